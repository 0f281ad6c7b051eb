"""What the norm and quantizing kernels have to compute, in plain PyTorch."""

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1e-30
"""For a row of zeros, which any scale fits."""


def quantize_static(x: torch.Tensor, scale: torch.Tensor, to: torch.dtype = FP8) -> torch.Tensor:
    """With `to` as fp32, the result is scaled and clamped but not rounded."""
    return (x.float() / scale.view(-1, 1)).clamp(-FP8_MAX, FP8_MAX).to(to)


def quantize_per_token(x: torch.Tensor, to: torch.dtype = FP8) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (x.float().abs().amax(1) / FP8_MAX).clamp(min=MIN_SCALE)
    return quantize_static(x, scale, to), scale


def rms_norm(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> list[torch.Tensor]:
    """RMSNorm of `x` + `residual`, in fp32. With a residual, also the sum."""
    total = x.float() if residual is None else x.float() + residual
    normed = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon) * weight
    return [normed] + ([] if residual is None else [total.to(x.dtype)])
