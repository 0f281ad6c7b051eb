"""The product on Hopper's own tensor-core instruction, for any number of rows."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import triton
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sglang_accel_plugins.kernels.fused import Tiled
from sglang_accel_plugins.kernels.hopper_kernel import hopper_kernel
from sglang_accel_plugins.kernels.packed import PackedWeight

_SWIZZLED, _PLAIN = NVMMASharedLayout(128, 16, 2), NVMMASharedLayout(0, 32, 2)


@dataclass(frozen=True)
class Hopper(Tiled):
    """It runs only at compute capability 9.0."""

    name: ClassVar[str] = "hopper"

    registers: int
    """For each thread at launch. This decides how many programs share a processor."""

    def fits(self, weight: PackedWeight, rows: int) -> bool:
        return (
            weight.packing == 32
            and weight.bits in (4, 8)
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
        out = x.new_empty((len(x), weight.width))
        self.fill(out, range(weight.width), x, weight, bias, arrivals)
        return out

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
        all_steps = 2 * triton.cdiv(depth, 2 * self.depth)
        steps = 2 * triton.cdiv(all_steps, 2 * self.splits)
        splits = triton.cdiv(all_steps, steps)
        partial = x.new_empty((splits, *out.shape) if splits > 1 else 1, dtype=torch.float32)
        height, groups = (
            self.depth * weight.bits // 32,
            triton.cdiv(self.depth, weight.kernel_group),
        )
        words, affine = weight.words[:, first:], weight.affine.view(torch.int32)[:, first:, 0]
        hopper_kernel[triton.cdiv(rows, self.rows), triton.cdiv(len(columns), self.width), splits](
            # Not its own strides: with one row, the first can be anything.
            TensorDescriptor(x, [rows, depth], [depth, 1], [self.rows, self.depth], _SWIZZLED),
            TensorDescriptor.from_tensor(words, [height, self.width], _PLAIN),
            TensorDescriptor.from_tensor(affine, [groups, self.width], _PLAIN),
            out if bias is None else bias[first:],  # One compiled kernel serves both cases.
            out[:, first:],
            partial,
            arrivals,
            rows,
            weight.width,
            steps,
            all_steps,
            int(bias is not None),
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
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

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        arrivals: torch.Tensor,
    ) -> torch.Tensor:
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        down, across = self.tiles(weight, len(x))
        whole = down * across // processors * processors // down
        if not whole or 2 * down * (across - whole) > processors:
            whole = across
        out, edge = x.new_empty((len(x), weight.width)), whole * self.width
        self.fill(out, range(edge), x, weight, bias, arrivals)
        if edge < weight.width:
            halved = replace(self, rows=self.rows // 2)
            halved.fill(out, range(edge, weight.width), x, weight, bias, arrivals)
        return out
