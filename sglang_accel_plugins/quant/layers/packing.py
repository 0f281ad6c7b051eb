"""Make room for packed weights, and write quantized matrices into it."""

import math
from dataclasses import replace

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.kernels.wna16 import reference
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.quant.layers.act_order import Room
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

_KINDS = {"uint": "plain", "int": "centered", "fp8": "fp8"}
_SLAB = 1 << 24


def new_weight(
    shape: tuple[int, ...],
    scheme: Scheme,
    in_fp8: bool,
    dtype: torch.dtype,
    device: torch.device,
    room: Room | None = None,
) -> PackedWeight:
    """`shape` is [N, K] with their padding, after the number of experts if there are several.

    Act-order may need other `room` along K.
    """
    *experts, n, k = shape
    # Unless it spans the row, a group has to be a power of two.
    k, group = room or (k, math.gcd(scheme.group & -scheme.group, k) if scheme.group else k)
    groups = k // group
    affine = torch.zeros((*experts, groups, n, 2), dtype=dtype, device=device)
    word = reference.WORD_TYPES[scheme.packing]
    words = affine.new_zeros((*experts, k * scheme.bits // scheme.packing, n), dtype=word)
    kind = "zero" if scheme.zero_points else _KINDS[scheme.codes]
    order = affine.new_zeros((*experts, k), dtype=torch.int32) if scheme.act_order else None
    weight = PackedWeight(words, affine, scheme.bits, kind, order=order)
    if not in_fp8:
        return weight
    scales = affine.new_ones((*experts, n), dtype=torch.float32)
    return replace(weight, activations="fp8", fp8_scales=scales)


def write(
    weight: PackedWeight, place: tuple[torch.Tensor, ...], matrix: QuantizedMatrix, name: str
) -> None:
    """`place` has a column for each row of `matrix`, after its expert if `weight` has several.

    For several experts at once, the tensors of `matrix` have one more axis in front.
    """
    scales = matrix.scales * reference.FP8_UNIT if weight.kind == "fp8" else matrix.scales
    offsets = matrix.zeros if weight.kind == "zero" else matrix.offsets
    pair = (scales, torch.zeros_like(scales) if offsets is None else offsets)
    affine = torch.stack([each.to(weight.affine.dtype) for each in pair], dim=-1)
    if not affine.isfinite().all():
        raise AccelError(f"{name} has scales beyond {affine.dtype}. Use --dtype bfloat16.")
    weight.affine.transpose(-3, -2)[place] = affine
    middle = 1 << weight.bits - 1 if weight.kind == "centered" else 0
    slabs = torch.split(matrix.codes.view(torch.uint8), max(1, _SLAB // weight.k), -2)
    # The sum wraps around.
    words = [reference.pack(slab + middle, weight.bits, weight.packing) for slab in slabs]
    weight.words.mT[place] = torch.cat(words, -1).mT
    if weight.order is not None:
        assert matrix.order is not None
        weight.order[place[:-1]] = matrix.order.int()
    if weight.fp8_scales is not None:
        own = replace(weight, affine=affine.transpose(-3, -2))
        weight.fp8_scales[place] = reference.fit_fp8_scales(own, slice(None))
