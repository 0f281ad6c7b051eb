"""Quantize a transformers model with GPTQ, with one decoder layer at a time on the device.

All samples go through the model in one batch. So each linear layer sees its whole input at once,
is quantized there and then, and hands the later layers what they will get when it is served.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.quant.algorithms import gptq_experts
from sglang_accel_plugins.quant.algorithms.gptq import Gptq
from sglang_accel_plugins.quant.algorithms.source import failing_as
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

# Routers, experts that are layers of their own, and the parts of latent attention, which SGLang
# uses in 16 bits.
_LEFT = re.compile(r"gate$|router|\.experts\.|(q_a|kv_a|kv_b)_proj")
_MIN_GROUP = 32


def quantize(
    model: Any,
    scheme: Scheme,
    samples: Sequence[list[int]],
    device: str,
    pack: Callable[[QuantizedMatrix, torch.dtype], Any],
) -> dict[str, Any]:
    """Returns the state dict, in which `pack` has made each quantized weight. `model` is spent."""
    lists = [each for each in model.get_decoder().modules() if type(each) is torch.nn.ModuleList]
    layers = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
    linears, state = _linears(model, layers, scheme), model.state_dict()
    experts = gptq_experts.find(model, layers)
    inputs = [linear.in_features for linear in linears.values()]
    _check_group(
        scheme, inputs + [k for each in experts.values() for k in each.down_proj.shape[1:]]
    )
    tokens = pad_sequence(
        [torch.tensor(each) for each in samples], batch_first=True, padding_value=-1
    )
    is_text = (tokens >= 0).flatten().to(device)
    progress = tqdm(desc="Quantizing", total=len(layers), unit="layer")

    @functools.lru_cache(maxsize=1)  # q, k and v get the same tensor.
    def solver(x: torch.Tensor) -> Gptq:
        rows = x.reshape(-1, x.shape[-1])
        return Gptq(rows[is_text] if len(rows) == len(is_text) else rows)

    def quantize_linear(name: str, linear: Any, inputs: tuple[torch.Tensor]) -> None:
        weight = state[f"{name}.weight"].to(device)
        matrix = solver(inputs[0]).quantize(weight, scheme, scheme.group or 0).checked(name)
        linear.weight.data = matrix.dequantize().to(linear.weight.dtype)
        state[f"{name}.weight"] = pack(matrix, weight.dtype)

    def quantize_experts(name: str, module: Any, *inputs: Any) -> None:
        originals = {own: state[f"{name}.{own}"] for own, _ in module.named_parameters()}
        for own, stack in gptq_experts.quantize(module, originals, inputs, is_text, scheme).items():
            state[f"{name}.{own}"] = pack(stack.checked(name), originals[own].dtype)

    def enter(layer: torch.nn.Module, *inputs: Any) -> Any:
        dtype = torch.float32 if device == "cpu" else None  # Most CPUs are slow in 16 bits.
        layer.to(device, dtype)
        return _moved(inputs, device, dtype)

    def leave(layer: torch.nn.Module, _: Any, outputs: Any) -> Any:
        layer.to("meta")
        progress.update()
        return _moved(outputs, "cpu", None)

    for name, linear in linears.items():
        linear.register_forward_pre_hook(functools.partial(quantize_linear, name))
    for name, module in experts.items():
        module.register_forward_pre_hook(
            functools.partial(quantize_experts, name), with_kwargs=True
        )
    for layer in layers:
        layer.register_forward_pre_hook(enter, with_kwargs=True)
        layer.register_forward_hook(leave)
    with progress, failing_as("Calibration failed"), torch.no_grad():
        model.base_model(input_ids=tokens.clamp(min=0), use_cache=False)
    return dict(state)


def _moved(tree: Any, device: str, dtype: torch.dtype | None) -> Any:
    return tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), tree
    )


def _linears(model: Any, layers: torch.nn.Module, scheme: Scheme) -> dict[str, torch.nn.Linear]:
    inside = set(layers.modules())
    linears = {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, torch.nn.Linear) and not _LEFT.search(name)
        if module.in_features % _MIN_GROUP == 0
    }
    if not linears:
        raise AccelError(f"This model has no linear layer that {scheme} can take.")
    return linears


def _check_group(scheme: Scheme, inputs: Sequence[int]) -> None:
    if (group := math.gcd(scheme.group or 0, *inputs)) != scheme.group:
        raise AccelError(
            f"Groups of {scheme.group} do not divide the inputs of all layers of this model. "
            f"Use --algorithm int4wo-{group}."
        )
