"""GPTQ for a transformers layer of experts, each on the tokens that are routed to it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sglang_accel_plugins.quant.algorithms.gptq import Gptq
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

logger = logging.getLogger(__name__)

_BORROWED = 256
"""How many of the layer's tokens each expert gets besides, since it may have few or none."""
_LAYOUTS = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
_ONLY_16_BITS = ("afmoe", "granitemoehybrid")
"""SGLang's code for these cannot hand a quantized expert to a plugin."""


def find(model: Any, layers: torch.nn.Module) -> dict[str, Any]:
    inside, found, left = set(layers.modules()), {}, []
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if module in inside and "down_proj" in own:
            fits = own.keys() in _LAYOUTS and not any(n % 32 for n in module.down_proj.shape[1:])
            if fits and model.config.model_type not in _ONLY_16_BITS:
                found[name] = module
            else:
                left.append(name)
    if left:
        logger.warning(
            "%d layers of experts, such as %s, stay 16-bit in the checkpoint, since SGLang could "
            "not serve them quantized from it.",
            len(left),
            left[0],
        )
    return found


def quantize(
    module: Any,
    originals: Mapping[str, torch.Tensor],
    inputs: Sequence[Any],
    is_text: torch.Tensor,
    scheme: Scheme,
) -> dict[str, QuantizedMatrix]:
    """For each parameter, [experts, N, K]. `module` gets the quantized values."""
    given: list[torch.Tensor] = [*inputs[0], *inputs[1].values()]
    x, *routing = given
    count, first = len(module.down_proj), min(originals.keys() - {"down_proj"})
    outputs_last = getattr(module, "is_transposed", not routing)
    if routing:
        chosen = (routing[0] == torch.arange(count, device=x.device)[:, None, None]).any(2)
        pool = x[is_text]
    else:  # Llama 4 gives each expert all tokens, with zeros for those that did not choose it.
        x = x.view(count, -1, x.shape[-1])
        chosen, pool = x.any(2), x.sum(0)[is_text]

    made: dict[str, list[QuantizedMatrix]] = {first: [], "down_proj": []}
    for expert in range(count):
        own = (x if routing else x[expert])[chosen[expert] & is_text]
        rows = torch.cat([own, pool[:: max(len(pool) // _BORROWED, 1)]])
        for name, matrices in made.items():
            weight, served = (
                originals[name][expert].to(x.device),
                getattr(module, name).data[expert],
            )
            if outputs_last:
                weight, served = weight.T, served.T
            matrix = Gptq(rows).quantize(weight.contiguous(), scheme, scheme.group or 0)
            served.copy_(matrix.dequantize())
            matrices.append(matrix)
            if name == first:
                rows = _activated(module, rows @ served.T, "gate" in first)
    return {name: _stacked(matrices) for name, matrices in made.items()}


def _stacked(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    codes, scales, offsets = (
        torch.stack([getattr(each, part).cpu() for each in matrices])
        for part in ("codes", "scales", "offsets")
    )
    return QuantizedMatrix(codes, scales, matrices[0].group, offsets)


def _activated(module: Any, results: torch.Tensor, is_gated: bool) -> Any:
    if not is_gated:
        return module.act_fn(results)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(results)
    gate, up = results.chunk(2, -1)
    return module.act_fn(gate) * up
