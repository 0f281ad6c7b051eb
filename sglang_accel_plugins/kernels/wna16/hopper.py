"""The product on Hopper's own tensor-core instruction, for any number of rows."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import triton
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.wna16.hopper_kernel import hopper_kernel
from sglang_accel_plugins.kernels.wna16.mma import Tiled
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

_PLAIN = NVMMASharedLayout(0, 32, 2)


@dataclass(frozen=True)
class Hopper(Tiled):
    """It runs only at compute capability 9.0."""

    name: ClassVar[str] = "hopper"

    registers: int
    """For each thread at launch. This decides how many programs share a processor."""

    @property
    def boxes(self) -> tuple[int, int]:
        """The rows of input that one copy brings to the tile's first band, and to its second."""
        upper = 1 << self.rows.bit_length() - 1
        return (upper, self.rows - upper) if upper < self.rows else (max(upper // 2, 8), 0)

    def fits(self, weight: PackedWeight, rows: int) -> bool:
        return (
            weight.packing == 32
            and weight.bits in ((4, 8) if weight.fp8_scales is None else (4,))
            and self.splits <= triton.cdiv(weight.depth, 2 * self.depth)
            and self.can_share(weight, rows)
        )

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        arrivals: torch.Tensor,
    ) -> torch.Tensor:
        out = weight.new_result(len(x))
        for kernel, columns in self.launches(weight, len(x)):
            kernel.fill(out, columns, x, weight, bias, arrivals)
        return launch.quantize(out) if weight.gated and weight.fp8_scales is not None else out

    def launches(self, weight: PackedWeight, rows: int) -> list[tuple["Hopper", range]]:
        return [(self, range(weight.width))]

    def fill(
        self,
        out: torch.Tensor,
        columns: range,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        arrivals: torch.Tensor,
    ) -> None:
        """All columns, or without splits, some whole tiles of them."""
        (rows, depth), first = x.shape, columns.start
        steps, splits, partial = self.share(weight, rows, steps_at_once=2)
        scales = (partial, partial)  # Not read.
        box, lower_box = self.boxes
        if weight.fp8_scales is not None:
            assert rows >= box
            x, row_scales = fp8_tokens.parts(x)
            scales = (row_scales, weight.fp8_scales[first:])
        height, groups = (
            self.depth * weight.bits // 32,
            triton.cdiv(self.depth, weight.kernel_group),
        )
        words, affine = weight.words[:, first:], weight.affine.view(torch.int32)[:, first:, 0]
        hopper_kernel[triton.cdiv(rows, self.rows), triton.cdiv(len(columns), self.width), splits](
            _in_boxes(x, box, self.depth),
            _in_boxes(x, lower_box, self.depth) if lower_box else None,
            TensorDescriptor.from_tensor(words, [height, self.width], _PLAIN),
            TensorDescriptor.from_tensor(affine, [groups, self.width], _PLAIN),
            *scales,
            out if bias is None else bias[first:],  # One compiled kernel serves both cases.
            out[:, first // 2 if weight.gated else first :],
            partial,
            arrivals,
            rows,
            weight.width,
            steps,
            2 * triton.cdiv(depth, 2 * self.depth),
            int(bias is not None),
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
            GATED=weight.gated,
            HEIGHT=self.rows,
            STAGES=self.stages,
            num_warps=self.warps,
            maxnreg=self.registers,
            launch_pdl=True,
        )


class HopperWaves(Hopper):
    """For tiles that each fill a processor, without splits.

    Where the last wave of them would leave most processors idle, tiles of half the height take it.
    """

    name = "hopper-waves"

    def fits(self, weight: PackedWeight, rows: int) -> bool:
        return weight.width % self.width == 0 and super().fits(weight, rows)

    def launches(self, weight: PackedWeight, rows: int) -> list[tuple[Hopper, range]]:
        processors = processor_count(weight.words.device)
        down, across = self.tiles(weight, rows)
        whole = down * across // processors * processors // down
        if whole in (0, across) or 2 * down * (across - whole) > processors:
            return super().launches(weight, rows)
        edge, halved = whole * self.width, replace(self, rows=self.rows // 2)
        return [(self, range(edge)), (halved, range(edge, weight.width))]


def _in_boxes(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    swizzled = NVMMASharedLayout(128, 8 * x.element_size(), 2)
    # Not its own strides: with one row, the first can be anything.
    return TensorDescriptor(x, list(x.shape), [x.shape[1], 1], [rows, columns], swizzled)


@functools.cache
def processor_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
