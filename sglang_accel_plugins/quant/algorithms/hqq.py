"""Half-quadratic quantization (HQQ), with torchao's solver."""

import functools
from typing import Any

import torch
from torch.nn import functional
from torchao.quantization import quant_primitives

from sglang_accel_plugins.quant.matrix import QuantizedMatrix

# On a GPU the solver works in fp16 by default, where large and nearly equal weights overflow.
_IN_FP32 = functools.partial(quant_primitives.optimize_weights_proximal_legacy, dtype=torch.float32)


def _solve(weight: torch.Tensor, bits: int, group: int, **options: Any) -> list[torch.Tensor]:
    """The codes, and each group's scale and zero."""
    codes, scales, zeros, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
        weight, nbits=bits, group_size=group, device=weight.device, **options
    )
    return [codes, scales.view(len(codes), -1), zeros.view(len(codes), -1)]


def unsigned(weight: torch.Tensor, bits: int, group: int) -> QuantizedMatrix:
    """Codes from 0 up, fitted in fp32."""
    codes, scales, zeros = _solve(
        weight, bits, group, compute_dtype=torch.float32, raw_output=True, optimize_weights=_IN_FP32
    )
    return QuantizedMatrix(codes, scales, group, -zeros * scales)


def as_torchao(weight: torch.Tensor, group: int) -> QuantizedMatrix:
    """Codes from -8 to 7, with the very values that torchao's int4 has."""
    n, k = weight.shape
    # torchao pads like this, and its solver stops by the mean error over all that it gets.
    padded = functional.pad(weight, (0, -k % 1024, 0, -n % 8))
    solve = functools.partial(_solve, padded, 4, group, compute_dtype=weight.dtype)
    codes, *affine = solve()
    if not affine[1].isfinite().all():
        codes, *affine = solve(optimize_weights=_IN_FP32)
    scales, offsets = (part[:n, : k // group] for part in affine)
    return QuantizedMatrix(codes[:n, :k].to(torch.int8) - 8, scales, group, offsets)
