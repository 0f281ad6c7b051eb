"""FP8 checkpoints in ModelOpt's layout, and the model that each one stands for.

Nothing here uses our package or ModelOpt. tests/engine/test_quantize.py holds both to ModelOpt.
"""

import functools
import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import models

FP8 = torch.float8_e4m3fn
STATIC, PER_TOKEN, BLOCKS = ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
RECIPES = {
    STATIC: "FP8_DEFAULT_CFG",
    PER_TOKEN: "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    BLOCKS: "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
}
CALIBRATION = models.prompts(*[128] * 8)


def to_fp8(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(FP8)


def spread(scale, shape):
    """A scale for each value of a weight."""
    if scale.dim() < 4:
        return scale.reshape(-1, 1)
    blocks = scale[:, 0, :, 0].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return blocks[: shape[0], : shape[1]]


def weight_scale(weight, algorithm):
    sizes = weight.float().abs()
    if algorithm == BLOCKS:
        largest = torch.nn.functional.max_pool2d(sizes[None], 128, ceil_mode=True)[0]
        return largest[:, None, :, None] / 448
    return (sizes.amax() if algorithm == STATIC else sizes.amax(1)) / 448


def largest_values(model):
    """For each linear layer, its largest input and its largest output."""
    largest = {}

    def note(name, _, inputs, output):
        largest[name] = (inputs[0].abs().max().float(), output.abs().max().float())

    linears = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    hooks = [module.register_forward_hook(functools.partial(note, n)) for n, module in linears]
    with torch.no_grad():
        model(torch.tensor(CALIBRATION, device=model.device))
    for hook in hooks:
        hook.remove()
    return largest


def save(model, folder, algorithm, keep=("lm_head",), kv_cache=False, **config):
    """Layers whose names end as in `keep` stay unquantized. `config` changes the description."""
    folder, tensors = Path(models.save(model, folder)), {}
    for name, (largest_input, largest_output) in largest_values(model).items():
        weight = model.get_submodule(name).weight.detach()
        if kv_cache and name.endswith(("k_proj", "v_proj")):
            # With room for the keys' norm and rotation: torch 2.11 makes NaN of a value too large.
            tensors[f"{name}.{name[-6]}_scale"] = (4 * largest_output + 32 * ("k_" in name)) / 448
        if not name.endswith(keep):
            tensors[f"{name}.weight_scale"] = scale = weight_scale(weight, algorithm)
            tensors[f"{name}.weight"] = to_fp8(weight, spread(scale, weight.shape))
            if algorithm == STATIC:
                tensors[f"{name}.input_scale"] = largest_input / 448
    change_tensors(folder, tensors)
    description = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": "FP8" if kv_cache else None,
        "exclude_modules": list(keep),
    }
    content = {"producer": {"name": "modelopt"}, "quantization": description | config}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))
    return str(folder)


def read_tensors(folder):
    return safetensors.torch.load((Path(folder) / "model.safetensors").read_bytes())


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {n: t.cpu() for n, t in (read_tensors(folder) | changes).items() if t is not None}
    safetensors.torch.save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})


def change_matching(folder, pattern, change):
    """For the tensors whose names start with a pattern. A `change` of None removes them."""
    for file in Path(folder).glob("*.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        tensors = safetensors.torch.load(file.read_bytes())
        for name in [name for name in tensors if re.match(pattern, name)]:
            tensor = tensors.pop(name)
            tensors |= {name: change(tensor)} if change else {}
        safetensors.torch.save_file(tensors, file, metadata)
    return folder


def load(folder, ranks=1, dtype=torch.float32, device="cpu"):
    """The model that the checkpoint stands for. Each rank scales its own part of a token."""
    config, tensors = transformers.AutoConfig.from_pretrained(folder), read_tensors(folder)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.requires_grad_(False).eval().named_parameters():
        layer = name.rpartition(".")[0]
        values = _experts(tensors, name, len(parameter)) if ".experts." in name else tensors[name]
        if values.dtype == FP8:
            scale, module = tensors[f"{layer}.weight_scale"], model.get_submodule(layer)
            values = values.float() * spread(scale, values.shape)
            if f"{layer}.input_scale" in tensors:
                fixed = float(tensors[f"{layer}.input_scale"])
                module.register_forward_pre_hook(functools.partial(_round_input, fixed, 1))
            elif scale.dim() == 1:
                parts = ranks if layer.endswith(("o_proj", "down_proj")) else 1
                module.register_forward_pre_hook(functools.partial(_round_input, None, parts))
        parameter.copy_(values)
    return model.to(device)


def _experts(tensors, name, count):
    """transformers saves them one by one, and holds them as one tensor."""

    def matrix(name):
        values = tensors[name].float()
        return values * spread(tensors.get(f"{name}_scale", torch.ones(())), values.shape)

    layer, _, own = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
    each = [[matrix(f"{layer}.{n}.{part}.weight") for part in parts] for n in range(count)]
    return torch.stack([torch.cat(matrices) for matrices in each])


def quantize_experts(folder, algorithm):
    """Those of a checkpoint from `save`."""
    changes = {}
    for name, weight in read_tensors(folder).items():
        if ".experts." in name:
            changes[f"{name}_scale"] = scale = weight_scale(weight, algorithm)
            changes[name] = to_fp8(weight, spread(scale, weight.shape))
            if algorithm == STATIC:
                changes[name.replace(".weight", ".input_scale")] = torch.tensor(0.02)
    change_tensors(folder, changes)
    return str(folder)


def _round_input(fixed, parts, _, inputs):
    x = inputs[0].float().unflatten(-1, (parts, -1))
    scale = fixed or x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return (to_fp8(x, scale).float() * scale).flatten(-2).to(inputs[0].dtype)


def assert_matches(ours, expected):
    """For fp32 engines, whose noise now and then tips a value over to the next FP8 number.

    That moves the later scores of one prompt. A wrong scale or a second rounding moves them all.
    """
    errors = (ours - expected).abs()
    assert (errors < 2e-4).float().mean() > 0.75, errors
    assert errors.mean() < 0.02, errors
