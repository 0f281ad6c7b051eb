"""What FlashInfer's functions compute, under their names, in plain PyTorch."""

import functools

import torch
from torch.nn import functional


def _norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float, shift: int) -> torch.Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float() + shift, epsilon)


def rmsnorm(
    x: torch.Tensor, weight: torch.Tensor, epsilon: float, out: torch.Tensor, shift: int = 0
) -> None:
    out.copy_(_norm(x, weight, epsilon, shift))


def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float, shift: int = 0
) -> None:
    total = x.float() + residual.float()
    residual.copy_(total)
    x.copy_(_norm(total, weight, epsilon, shift))


def silu_and_mul(x: torch.Tensor, out: torch.Tensor) -> None:
    gate, up = x.float().chunk(2, dim=-1)
    out.copy_(functional.silu(gate) * up)


def gelu_and_mul(x: torch.Tensor, out: torch.Tensor, approximate: str = "none") -> None:
    gate, up = x.float().chunk(2, dim=-1)
    out.copy_(functional.gelu(gate, approximate=approximate) * up)


gemma_rmsnorm = functools.partial(rmsnorm, shift=1)
gemma_fused_add_rmsnorm = functools.partial(fused_add_rmsnorm, shift=1)
gelu_tanh_and_mul = functools.partial(gelu_and_mul, approximate="tanh")
