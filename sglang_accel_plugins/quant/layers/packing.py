"""Make room for packed weights, and write quantized matrices into it."""

import math
from dataclasses import replace

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.kernels.wna16 import reference
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

_KINDS = {"uint": "plain", "int": "centered", "fp8": "fp8"}
_SLAB = 1 << 24


def new_weight(
    shape: tuple[int, ...], scheme: Scheme, in_fp8: bool, dtype: torch.dtype, device: torch.device
) -> PackedWeight:
    """`shape` is [N, K] with their padding, after the number of experts if there are several."""
    *experts, n, k = shape
    groups = k // math.gcd(scheme.group or k, k)
    affine = torch.zeros((*experts, groups, n, 2), dtype=dtype, device=device)
    word = reference.WORD_TYPES[scheme.packing]
    words = affine.new_zeros((*experts, k * scheme.bits // scheme.packing, n), dtype=word)
    weight = PackedWeight(words, affine, scheme.bits, _KINDS[scheme.codes])
    if not in_fp8:
        return weight
    scales = affine.new_ones((*experts, n), dtype=torch.float32)
    return replace(weight, activations="fp8", fp8_scales=scales)


def write(weight: PackedWeight, columns: torch.Tensor, matrix: QuantizedMatrix, name: str) -> None:
    """`columns` has a column of `weight` for each row of `matrix`."""
    scales = matrix.scales * reference.FP8_UNIT if weight.kind == "fp8" else matrix.scales
    offsets = torch.zeros_like(scales) if matrix.offsets is None else matrix.offsets
    affine = torch.stack([scales, offsets], dim=-1).to(weight.affine.dtype)
    if not affine.isfinite().all():
        raise AccelError(f"{name} has scales beyond {affine.dtype}. Use --dtype bfloat16.")
    weight.affine[:, columns] = affine.transpose(0, 1)
    middle = 1 << weight.bits - 1 if weight.kind == "centered" else 0
    rows = max(1, _SLAB // weight.k)
    for at, codes in zip(*(torch.split(t, rows) for t in (columns, matrix.codes)), strict=True):
        unsigned = codes.view(torch.uint8) + middle  # The sum wraps around.
        weight.words[:, at] = reference.pack(unsigned, weight.bits, weight.packing)
    if weight.fp8_scales is not None:
        weight.fp8_scales[columns] = reference.fit_fp8_scales(weight, columns)
