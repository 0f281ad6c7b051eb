"""Weights with one FP8 or int8 code in each byte, and their GEMM in plain PyTorch."""

from typing import NamedTuple

import torch
from torch.nn import functional

from sglang_accel_plugins.kernels.norm_act.reference import FP8, FP8_MAX


class ByteWeight(NamedTuple):
    """weight[n, k] = codes[n, k] * scales[n // row_group, k // column_group]"""

    codes: torch.Tensor
    scales: torch.Tensor
    row_group: int
    column_group: int

    @property
    def n(self) -> int:
        return self.codes.shape[0]

    @property
    def k(self) -> int:
        return self.codes.shape[1]


class Gemm(NamedTuple):
    """One call of a layer. Every kernel takes this."""

    x: torch.Tensor
    """[M, K]: codes that `x_scale` multiplies, or without a scale, values of type `dtype`."""
    x_scale: torch.Tensor | None
    """One scale for all tokens, or one for each."""
    weight: ByteWeight
    bias: torch.Tensor | None
    dtype: torch.dtype
    gated_scale: torch.Tensor | None = None
    """If given, the result is SiLU of the first half times the second, in FP8 of this scale."""

    def new_result(self) -> torch.Tensor:
        if self.gated_scale is None:
            return self.x.new_empty((len(self.x), self.weight.n), dtype=self.dtype)
        return self.x.new_empty((len(self.x), self.weight.n // 2), dtype=FP8)


def unrounded_gemm(call: Gemm, outputs_at_once: int = 1024) -> torch.Tensor:
    """The result in fp32, before it is rounded. A gated one is already divided by its scale."""
    x, weight = call.x, call.weight
    if call.x_scale is not None:
        x = x.float() * call.x_scale.view(-1, 1)
    x, parts = x.float(), []
    columns = torch.arange(weight.k, device=x.device) // weight.column_group
    for first in range(0, weight.n, outputs_at_once):
        rows = torch.arange(first, min(first + outputs_at_once, weight.n), device=x.device)
        scales = weight.scales[rows // weight.row_group]
        scales = scales[:, columns] if scales.shape[1] > 1 else scales
        parts.append(x @ (weight.codes[first : first + len(rows)].float() * scales).T)
    out = torch.cat(parts, dim=1)
    if call.bias is not None:
        out += call.bias
    if call.gated_scale is None:
        return out
    gate, up = out.chunk(2, dim=1)
    return (functional.silu(gate) * up / call.gated_scale).clamp(-FP8_MAX, FP8_MAX)


def gemm(call: Gemm) -> torch.Tensor:
    return unrounded_gemm(call).to(call.dtype if call.gated_scale is None else FP8)
