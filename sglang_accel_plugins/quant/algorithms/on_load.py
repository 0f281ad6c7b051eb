"""Quantize a weight as it loads, with the quantizer that its scheme names."""

from collections.abc import Iterator, Sequence

import torch
from torchao.quantization import Float8Tensor, Int8Tensor, PerRow, PerTensor
from torchao.quantization.quantize_.common import KernelPreference

from sglang_accel_plugins.kernels.layout import pad_last
from sglang_accel_plugins.quant.algorithms import grid, hqq, weighted_fit
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

_SLABS = {"hqq": 1 << 24, "torchao": 1 << 26}
"""Weights at a time. The first needs about 32 bytes for each, and the second up to 20."""
_FITTED_SLABS = {"cuda": 1 << 24, "cpu": 1 << 17}
"""These need about 24 bytes. On a CPU, they fit its cache."""


def quantize(matrix: torch.Tensor, scheme: Scheme, group: int | None = None) -> QuantizedMatrix:
    """A weight, or activations. This calls what `quantize_` does, which would also set inductor."""
    group = group or scheme.group or matrix.shape[1]
    if scheme.quantizer == "hqq":
        return hqq.unsigned(matrix, scheme.bits, group)
    if scheme.bits == 4:
        return hqq.as_torchao(matrix, group)
    granularity = PerTensor() if scheme.per_tensor else PerRow()
    if scheme.codes == "int":
        made = Int8Tensor.from_hp(matrix.contiguous(), granularity)
    else:
        made = Float8Tensor.from_hp(
            matrix.contiguous(), granularity=granularity, kernel_preference=KernelPreference.TORCH
        )
    return QuantizedMatrix.per_row(made.qdata, made.scale)


def quantize_in_slabs(
    weight: torch.Tensor, scheme: Scheme, k: int, group: int, statistics: torch.Tensor | None = None
) -> Iterator[QuantizedMatrix]:
    """Some rows at a time, to bound the memory, and each padded to `k` inputs.

    With the `statistics` of a text, the weighted fit replaces the scheme's own quantizer.
    """
    if statistics is None:
        rows = len(weight) if scheme.per_tensor else _SLABS[str(scheme.quantizer)] // k
        return (quantize(slab, scheme, group) for slab in _slabs(weight, rows, k))
    importance = weighted_fit.importance_of(pad_last(statistics, k))
    return _fit_in_slabs(weight, scheme, importance, group)


def _fit_in_slabs(
    weight: torch.Tensor, scheme: Scheme, importance: torch.Tensor, group: int
) -> Iterator[QuantizedMatrix]:
    importance, k = importance.to(weight.device), len(importance)
    rows = _FITTED_SLABS[weight.device.type] // k
    return (weighted_fit.fit(slab, importance, scheme, group) for slab in _slabs(weight, rows, k))


def round_in_slabs(
    weight: torch.Tensor, scheme: Scheme, k: int, group: int
) -> Iterator[QuantizedMatrix]:
    """Quickly and roughly."""
    rows = _FITTED_SLABS[weight.device.type] // k
    return (grid.round_plainly(slab, scheme, group) for slab in _slabs(weight, rows, k))


def how_many_together(weight: torch.Tensor) -> int:
    """A power of two. Alone, a small matrix takes a GPU less time than its launches take."""
    return 1 << max((_FITTED_SLABS[weight.device.type] // weight.numel()).bit_length() - 1, 0)


def quantize_together(
    weights: Sequence[torch.Tensor],
    scheme: Scheme,
    k: int,
    group: int,
    statistics: torch.Tensor | None,
) -> QuantizedMatrix:
    """Fit each matrix with its own statistics, or without any round it roughly. Stacks the results.

    Groups are fitted one by one, so matrices can lie side by side.
    """
    joined = torch.cat([_padded(weight, k) for weight in weights], 1)
    if statistics is None:
        made = list(round_in_slabs(joined, scheme, joined.shape[1], group))
    else:
        importance = weighted_fit.importance_of(statistics).flatten()
        made = list(_fit_in_slabs(joined, scheme, importance, group))
    codes, scales, offsets = (
        torch.cat([getattr(each, part) for each in made])
        .reshape(len(joined), len(weights), -1)
        .transpose(0, 1)
        for part in ("codes", "scales", "offsets")
    )
    return QuantizedMatrix(codes, scales, group, offsets)


def _slabs(weight: torch.Tensor, rows: int, k: int) -> Iterator[torch.Tensor]:
    return (_padded(slab, k) for slab in torch.split(weight, max(1, rows)))


def _padded(weight: torch.Tensor, k: int) -> torch.Tensor:
    """Padding meets only zero activations. Repeating a weight keeps its group's range."""
    return torch.cat([weight, weight[:, -1:].expand(-1, k - weight.shape[1])], dim=1)
