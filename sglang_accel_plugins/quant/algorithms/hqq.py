"""Choose codes, scales and offsets with torchao's HQQ."""

import functools

import torch
from torchao.quantization import quant_primitives

# On a GPU it would work in fp16, where a group of large and nearly equal weights overflows.
_SOLVER = functools.partial(quant_primitives.optimize_weights_proximal_legacy, dtype=torch.float32)


def quantize(weight: torch.Tensor, bits: int, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and each group's scale and offset along a last axis."""
    codes, scale, zero, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
        weight,
        nbits=bits,
        group_size=group,
        compute_dtype=torch.float32,
        device=weight.device,
        raw_output=True,
        optimize_weights=_SOLVER,
    )
    return codes, torch.stack([scale, -zero * scale], dim=-1)
