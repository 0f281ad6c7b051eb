"""A matrix in one of the schemes, with one value in each byte, and how torchao makes it."""

import functools
from typing import NamedTuple

import torch
from torch.nn import functional
from torchao.quantization import Float8Tensor, Int8Tensor, PerRow, PerTensor, quant_primitives
from torchao.quantization.quantize_.common import KernelPreference

from sglang_accel_plugins.quant.scheme import Scheme

CODE_TYPES = {"int4": torch.int8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_FP32_SOLVER = functools.partial(
    quant_primitives.optimize_weights_proximal_legacy, dtype=torch.float32
)


class Quantized(NamedTuple):
    """matrix = codes * scale + zero. int4's codes go from -8 to 7, and only it has a `zero`."""

    codes: torch.Tensor
    scale: torch.Tensor
    """[rows, groups], as `zero` is."""
    zero: torch.Tensor | None = None

    def decode(self) -> torch.Tensor:
        values = self.codes.float().reshape(*self.scale.shape, -1) * self.scale[..., None]
        return (values if self.zero is None else values + self.zero[..., None]).flatten(1)

    def part(self, rows: torch.Tensor, first: int, depth: int, group: int) -> "Quantized":
        """`depth` columns from `first` on, padded if need be, in groups that lie within ours."""
        codes = self.codes.view(torch.int8)[rows, first : first + depth]
        codes = functional.pad(codes, (0, depth - codes.shape[1])).view(self.codes.dtype)
        starts = torch.arange(first, first + depth, group, device=codes.device)
        groups = starts.clamp(max=self.codes.shape[1] - 1) // self.group
        zero = None if self.zero is None else self.zero[rows][:, groups]
        return Quantized(codes, self.scale[rows][:, groups], zero)

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scale.shape[1]


def by_row(codes: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """From 8-bit codes, with one scale in all or for each row."""
    scale = scale.float().reshape(-1, 1).expand(len(codes), 1)
    # For a row of zeros, torchao's FP8 has the scale 0 and codes of 0 / 0.
    return Quantized(codes.view(torch.int8).masked_fill(scale == 0, 0).view(codes.dtype), scale)


def quantize(matrix: torch.Tensor, scheme: Scheme, group: int | None = None) -> Quantized:
    """A weight or an input. This is what `quantize_` calls, without its changes to inductor."""
    if scheme.values == "int4":
        return _hqq(matrix, group or scheme.group)
    granularity = PerTensor() if scheme.per_tensor else PerRow()
    if scheme.values == "int8":
        made = Int8Tensor.from_hp(matrix.contiguous(), granularity)
    else:
        made = Float8Tensor.from_hp(
            matrix.contiguous(), granularity=granularity, kernel_preference=KernelPreference.TORCH
        )
    return by_row(made.qdata, made.scale)


def _hqq(weight: torch.Tensor, group: int | None) -> Quantized:
    rows, depth = weight.shape
    solve = functools.partial(
        quant_primitives._choose_qparams_and_quantize_affine_hqq,
        # torchao pads like this, and its solver stops by the mean error over all that it gets.
        functional.pad(weight, (0, -depth % 1024, 0, -rows % 8)),
        nbits=4,
        group_size=group,
        compute_dtype=weight.dtype,
        device=weight.device,
    )
    codes, scale, zero, _ = solve()
    if not zero.isfinite().all():  # On a GPU it works in fp16, where large equal weights overflow.
        codes, scale, zero, _ = solve(optimize_weights=_FP32_SOLVER)
    scale, zero = (
        t.view(len(codes), -1)[:rows, : depth // (group or depth)] for t in (scale, zero)
    )
    return Quantized(codes[:rows, :depth].to(torch.int8) - 8, scale, zero)
