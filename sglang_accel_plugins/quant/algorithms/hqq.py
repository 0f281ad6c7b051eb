"""Half-quadratic quantization (HQQ), with torchao's solver."""

import functools
from typing import Any

import torch
from torch.nn import functional
from torchao.quantization import quant_primitives

from sglang_accel_plugins.quant.matrix import QuantizedMatrix

# On a GPU the solver works in fp16 by default, where large and nearly equal weights overflow.
_IN_FP32 = functools.partial(quant_primitives.optimize_weights_proximal_legacy, dtype=torch.float32)
_MIN_STEP = 1 / 2e4
"""torchao raises a smaller step to this."""


def _solve(weight: torch.Tensor, bits: int, group: int, **options: Any) -> list[torch.Tensor]:
    """The codes, each group's scale and zero, and the power of two that those are too large by."""
    groups = weight.reshape(len(weight), -1, group)
    low, high = groups.aminmax(dim=2)
    steps = (high.float() - low) / ((1 << bits) - 1)
    boosts = (_MIN_STEP / steps).log2().ceil().exp2().nan_to_num(posinf=1).clamp(min=1)
    codes, scales, zeros, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
        (groups * boosts[..., None]).flatten(1), bits, group, device=weight.device, **options
    )
    return [codes, scales.view_as(boosts), zeros.view_as(boosts), boosts]


def unsigned(weight: torch.Tensor, bits: int, group: int) -> QuantizedMatrix:
    """Codes from 0 up, fitted in fp32."""
    codes, scales, zeros, boosts = _solve(
        weight, bits, group, compute_dtype=torch.float32, raw_output=True, optimize_weights=_IN_FP32
    )
    return QuantizedMatrix(codes, scales / boosts, group, -zeros * scales / boosts)


def as_torchao(weight: torch.Tensor, group: int) -> QuantizedMatrix:
    """Codes from -8 to 7, with the very values that torchao's int4 has above `_MIN_STEP`."""
    n, k = weight.shape
    # torchao pads like this, and its solver stops by the mean error over all that it gets.
    padded = functional.pad(weight, (0, -k % 1024, 0, -n % 8))
    solve = functools.partial(_solve, padded, 4, group, compute_dtype=weight.dtype)
    codes, *affine, boosts = solve()
    if not affine[1].isfinite().all():
        codes, *affine, boosts = solve(optimize_weights=_IN_FP32)
    scales, offsets = ((part / boosts).to(part.dtype)[:n, : k // group] for part in affine)
    return QuantizedMatrix(codes[:n, :k].to(torch.int8) - 8, scales, group, offsets)
