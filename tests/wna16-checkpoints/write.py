"""Write this folder's checkpoints with the real libraries: write.py LIBRARY [NAME ...]

Run it from the repository's root with that on PYTHONPATH, once for each library. They need separate
environments: gptqmodel 7.7.0, auto-round 0.16.1, llmcompressor 0.15.0, and compressed-tensors
0.18.0, the last to have `actorder: group`.

Each folder's decoded.json has the SHA-256 of every weight as its library decodes it, in fp32.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import models
from tests.support.wna16 import digest

HERE = Path(__file__).parent
SIZES = models.SMALL | {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
MOE = SIZES | {"head_dim": 16, "num_experts_per_tok": 2, "num_hidden_layers": 1}
MODELS = {
    "llama": transformers.LlamaConfig(**SIZES),
    "biased": transformers.LlamaConfig(**SIZES, attention_bias=True),
    "qwen2": transformers.Qwen2Config(**SIZES),
    "qwen3-moe": transformers.Qwen3MoeConfig(**MOE, num_experts=4, moe_intermediate_size=128),
    "glm4-moe": transformers.Glm4MoeConfig(
        **MOE, n_routed_experts=4, moe_intermediate_size=64, first_k_dense_replace=0
    ),
}
TEXTS = [bytes(own).decode(errors="ignore") for own in models.prompts(*[600] * 16)]


def source(model, folder):
    """Some rows are positive throughout, which gives them a zero point of 0."""
    if model == "smollm2":
        return models.smollm2()
    built = models.build(MODELS[model]).requires_grad_(False)
    for name, weight in built.named_parameters():
        if name.endswith("o_proj.weight"):
            weight[3::16] = weight[3::16].abs() + 0.05
    return models.save(built.half(), folder)


def gptqmodel(folder, out, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    os.cpu_count = lambda: 8  # Its thread pools do not start on fewer than four cores.
    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **settings)
    model = GPTQModel.load(folder, config)
    samples = [model.tokenizer.encode(text) for text in TEXTS]
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(out))


def auto_round(folder, out, form, **settings):
    from auto_round import AutoRound

    plain = {"iters": 0, "disable_opt_rtn": True, "low_cpu_mem_usage": False, "device_map": "cpu"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = AutoRound(loaded, tokenizer, **plain, **settings)
    _, written = model.quantize_and_save(str(out / "all"), format=form)
    shutil.copytree(written if isinstance(written, str) else written[0], out, dirs_exist_ok=True)


def llmcompressor(folder, out, ignore=("lm_head",), **settings):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(ignore=list(ignore), **settings)
    oneshot(model=folder, recipe=recipe, output_dir=str(out))


def compressed_tensors(folder, out):
    """Plain rounding, in groups that are scattered at random."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    config = QuantizationConfig(
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        format="pack-quantized",
        quantization_status="compressed",
    )
    scheme = config.config_groups["group_0"]
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        order = torch.randperm(weight.shape[1])
        groups = weight[:, order].unflatten(1, (-1, 32))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state["weight_g_idx"] = (order.argsort() // 32).int()
        packed = PackedQuantizationCompressor.compress(state, scheme)
        tensors |= {name.removesuffix("weight") + part: own for part, own in packed.items()}
    safetensors.torch.save_file(tensors, out / "model.safetensors", {"format": "pt"})
    described = transformers.AutoConfig.from_pretrained(folder)
    described.quantization_config = config.model_dump(mode="json")
    described.save_pretrained(out)


def decode_classic(config, module, parts):
    """By gptqmodel. It can read all that auto-round writes, which has no decoder for AWQ."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    form = config.get("packing_format") or config.get("checkpoint_format", "gptq")
    codes, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
    (groups, n), bits = scales.shape, 32 * zeros.shape[1] // scales.shape[1]
    if config["quant_method"] == "awq" or "awq" in form:
        return dequantize_gemm(codes, zeros, scales, bits, len(codes) // groups).T
    k = len(codes) * 32 // bits
    layer = TorchLinear(bits, k // groups, False, True, k, n)
    layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales
    layer.g_idx = parts.get("g_idx", torch.arange(k) // (k // groups))
    if form in ("gptq", "auto_round:auto_gptq"):
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    return layer.dequantize_weight().T


def decode_compressed(config, module, parts):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_name

    groups = QuantizationConfig.model_validate(config).config_groups.values()
    named = [own for own in groups if any(match_name(module, name) for name in own.targets)]
    [scheme] = named or [own for own in groups if "Linear" in own.targets]
    parts["weight_scale"] = parts["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    return compressor.decompress(parts, scheme)["weight"]


def record(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors, digests = safetensors.torch.load_file(folder / "model.safetensors"), {}
    decode = decode_compressed if config["quant_method"] == "compressed-tensors" else decode_classic
    for name in tensors:
        module, _, part = name.rpartition(".")
        if part in ("scales", "weight_scale"):
            own = {n.split(".")[-1]: t for n, t in tensors.items() if n.startswith(f"{module}.")}
            digests[f"{module}.weight"] = digest(decode(config, module, own))
    (folder / "decoded.json").write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n")


def group(targets, bits, size, symmetric):
    sizes = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    return {"targets": targets, "weights": {"num_bits": bits, "symmetric": symmetric, **sizes}}


DYNAMIC = {r"-:.*\.0\..*v_proj": {}, r"+:.*\.1\.mlp": {"bits": 8, "desc_act": False}}
MIXED = {
    "model.layers.0.self_attn.k_proj": {"bits": 8, "group_size": 64},
    "model.layers.1.mlp.down_proj": {"bits": 16},
}
ACT_ORDER = {"bits": 4, "group_size": 32, "desc_act": True}
ASYMMETRIC = {"scheme": "W4A16", "group_size": 32, "sym": False}
CHECKPOINTS = {
    "gptq": (gptqmodel, "biased", {"bits": 4, "group_size": 64, "desc_act": False}),
    "gptq-act-order": (gptqmodel, "llama", ACT_ORDER | {"sym": False, "dynamic": DYNAMIC}),
    "gptq-v2": (
        gptqmodel,
        "llama",
        {"bits": 8, "group_size": -1, "sym": False, "desc_act": False, "format": "gptq_v2"},
    ),
    "gptq-experts": (
        gptqmodel,
        "qwen3-moe",
        ACT_ORDER | {"dynamic": {r".*experts\.1\.down": {"bits": 8, "desc_act": False}}},
    ),
    "awq": (auto_round, "qwen2", ASYMMETRIC | {"form": "auto_awq"}),
    "awq-experts": (auto_round, "qwen3-moe", ASYMMETRIC | {"form": "auto_awq", "group_size": 64}),
    "auto-round": (
        auto_round,
        "llama",
        {"scheme": "W4A16", "group_size": 32, "layer_config": MIXED, "form": "auto_round"},
    ),
    "auto-round-awq": (auto_round, "llama", ASYMMETRIC | {"form": "auto_round:auto_awq"}),
    "auto-round-v2": (auto_round, "llama", ASYMMETRIC | {"form": "auto_round:gptqmodel"}),
    "compressed": (
        llmcompressor,
        "qwen2",
        {
            "config_groups": {
                "group_0": group(["Linear"], 4, 64, False),
                "group_1": group(["re:.*down_proj"], 8, None, True),
            }
        },
    ),
    "compressed-experts": (
        llmcompressor,
        "glm4-moe",
        {
            "config_groups": {"group_0": group(["Linear"], 4, 32, True)},
            "ignore": ["lm_head", "re:.*shared_experts.*", "re:.*mlp.gate$"],
        },
    ),
    "compressed-act-order": (compressed_tensors, "llama", {}),
    "compressed-fp8": (llmcompressor, "llama", {"targets": "Linear", "scheme": "FP8_DYNAMIC"}),
}

# Too large for the repository, and so written only if named. The tests on a GPU use them.
PUBLISHED = {
    "smollm2-awq": (auto_round, "smollm2", ASYMMETRIC | {"form": "auto_awq", "group_size": 64}),
    "smollm2-act-order": (gptqmodel, "smollm2", ACT_ORDER | {"group_size": 64}),
}


def main(library, *names):
    for name in names or CHECKPOINTS:
        writer, model, settings = (CHECKPOINTS | PUBLISHED)[name]
        if writer.__name__ != library.replace("-", "_"):
            continue
        with tempfile.TemporaryDirectory() as folder:
            (out := Path(folder, "out")).mkdir()
            writer(source(model, f"{folder}/source"), out, **settings)
            (HERE / name).mkdir(exist_ok=True)
            shutil.copyfile(out / "config.json", HERE / name / "config.json")
            tensors = {}
            for file in out.glob("*.safetensors"):
                tensors |= safetensors.torch.load_file(file)
            safetensors.torch.save_file(tensors, HERE / name / "model.safetensors")
        record(HERE / name)


if __name__ == "__main__":
    main(*sys.argv[1:])
