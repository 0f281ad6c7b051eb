"""Load models as a rank does, and save what each then holds: load_only.py PLAN

PLAN is a JSON list of [flags, updates, file]. An update is a checkpoint's folder, or a file of
tensors. There is no forward pass, so this also covers models that the CPU engine cannot run. Each
model gets a fork, since a process can load only one.
"""

import importlib
import json
import os
import re
import sys
import traceback
from pathlib import Path

import safetensors.torch
import torch


class Loaded(BaseException):
    pass


def decoded(implementation):
    """A plugin's matrix, with its outputs in the order of the host's layer."""
    from sglang_accel_plugins.kernels.wna16 import reference

    if hasattr(implementation, "parts"):
        layer = implementation._layer
        values = torch.zeros(layer.outputs, layer.inputs)
        for start, part in implementation.parts.items():
            outputs = part.layer.outputs
            values[start : start + outputs] = decoded(part)[:outputs, : layer.inputs]
        return values
    weight = implementation.weight
    if isinstance(weight, reference.PackedWeight):
        values = reference.dequantize(weight).T
        return torch.cat([values[0::2], values[1::2]]) if weight.gated else values
    scales = weight.scales.repeat_interleave(weight.row_group, 0)
    return weight.codes.float() * scales.repeat_interleave(weight.column_group, 1)


def decoded_experts(experts):
    """As the host holds them."""
    from sglang_accel_plugins.kernels.wna16 import reference

    layer = experts.layer
    gate_up, down = (
        torch.stack([reference.dequantize(weight.of_expert(e)).T for e in range(layer.experts)])
        for weight in (experts.gate_up, experts.down)
    )
    halves = len(layer.projections) - 1
    gate_up = gate_up[:, : halves * layer.intermediate, : layer.hidden]
    if not layer.has_bias:
        gate_up = torch.cat([gate_up[:, half::halves] for half in range(halves)], 1)
    return {"w13_weight": gate_up, "w2_weight": down[:, : layer.hidden, : layer.intermediate]}


def weights_of(model):
    """Every parameter, decoded to the values that it stands for."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if hasattr(method, "implementation") and hasattr(module, "w13_weight"):
            weights |= {
                f"{name}.{own}": w for own, w in decoded_experts(method.implementation).items()
            }
        elif hasattr(method, "implementation"):
            values = decoded(method.implementation)
            for start, shard in getattr(method, "unquantized", {}).items():
                values[start : start + len(shard)] = shard
            weights[f"{name}.weight"] = values  # Also for an embedding that is tied to it.
    for name, module in model.named_modules():
        if getattr(module, "is_kv_shared_layer", False):  # Its own k and v are never written.
            weights[f"{name}.qkv_proj.weight"] = weights[f"{name}.qkv_proj.weight"][: module.q_size]
    for name, codes in weights.items():
        if codes.dtype == torch.float8_e4m3fn:  # SGLang's, with a scale for each shard.
            scale = weights[f"{name}_scale"].reshape(*codes.shape[:-2], -1, 1, 1)
            shards = codes.float().unflatten(-2, (scale.shape[-3], -1))
            weights[name] = (shards * scale).flatten(-3, -2)
    for name in [name for name in weights if name.endswith(".experts.0.w1.weight")]:
        weights |= as_fused_experts(weights, name.removesuffix(".0.w1.weight"))
    return {name: weight.detach().float().clone() for name, weight in weights.items()}


def as_fused_experts(weights, layer):
    """With ModelOpt, SGLang builds Mixtral's experts of linear layers."""
    w1, w2, w3 = (
        torch.stack(
            [w for n, w in weights.items() if re.fullmatch(rf"{layer}.\d+.{own}.weight", n)]
        )
        for own in ("w1", "w2", "w3")
    )
    return {f"{layer}.w13_weight": torch.cat([w1, w3], 1), f"{layer}.w2_weight": w2}


def state_of(runner):
    from sglang.srt.layers.radix_attention import RadixAttention

    from sglang_accel_plugins.core.report import join_stages
    from sglang_accel_plugins.host.loading.load import Load

    held = {
        name: getattr(getattr(module, "quant_method", None), "implementation", None)
        for name, module in runner.model.named_modules()
    }
    return {
        "weights": weights_of(runner.model),
        "kv_scales": {
            name: (module.layer_id, module.k_scale_float, module.v_scale_float)
            for name, module in runner.model.named_modules()
            if isinstance(module, RadixAttention)
        },
        "held": [*{id(own): name for name, own in held.items() if own}.values()],
        "report": join_stages([Load.finished.report]),
    }


def prepare_host():
    from sglang.srt.layers.quantization import modelopt_quant
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins import load_plugins

    load_plugins()

    def stop(runner):
        raise Loaded(runner)

    ModelRunner.alloc_memory_pool = stop
    # Qwen3-Next and Kimi K3 ask for the GPU as they are built, and DeepSeek V4 for a rotary
    # embedding that SGLang has only in its general form.
    torch.get_device_module = lambda *_: torch.cpu
    torch.cuda.Stream = torch.cpu.Stream
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
    # SGLang's own FP8 layers need a GPU to put their weights in the order of its kernels.
    for method in (modelopt_quant.ModelOptFp8LinearMethod, modelopt_quant.ModelOptFp8MoEMethod):
        method.process_weights_after_loading = lambda *_: None


def update(runner, path):
    if os.path.isdir(path):
        answer = runner.weight_updater.update_weights_from_disk(path, "auto")
    else:
        tensors = list(safetensors.torch.load_file(path).items())
        direct = "direct" if path.endswith("direct") else None
        answer = runner.weight_updater.update_weights_from_tensor(tensors, load_format=direct)
    return state_of(runner) | {"answer": answer}


def requantize(runner):
    """As calibration does once its text has run."""
    from sglang_accel_plugins.host.loading.load import Load

    tensors = runner.loader._get_all_weights(runner.model_config, runner.model)
    Load.finished.weights.requantize(tensors)
    return weights_of(runner.model)


def load(benchmark, flags, updates):
    sys.argv = ["load_only", *flags]
    try:
        benchmark.cli_main()
    except Loaded as loaded:
        from sglang_accel_plugins.host.loading.load import Load

        [runner] = loaded.args
        as_loaded = state_of(runner)["kv_scales"]
        Load.finished.settle_kv_cache(torch.float8_e4m3fn)  # As on a GPU.
        reads_files = "--torchao-config" in flags and "dummy" not in flags
        return state_of(runner) | {
            "kv_scales_as_loaded": as_loaded,
            "requantized": reads_files and requantize(runner),
            "updates": [update(runner, path) for path in updates],
        }
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": str(error), "type": type(error).__name__}


def main(plan):
    prepare_host()
    renamed = importlib.util.find_spec("sglang.benchmark.model_batch")
    benchmark = importlib.import_module(renamed.name if renamed else "sglang.benchmark.one_batch")
    for flags, updates, file in plan:
        if not (child := os.fork()):
            os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{file}.rendezvous"
            try:
                torch.save(load(benchmark, flags, updates), file)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
