"""The GEMM on Hopper's `wgmma`, for small and large M."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import triton
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.waves import before_last_wave
from sglang_accel_plugins.kernels.wna16.hopper_kernel import hopper_kernel
from sglang_accel_plugins.kernels.wna16.mma import Tiled
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

_PLAIN = NVMMASharedLayout(0, 32, 2)


@dataclass(frozen=True)
class Hopper(Tiled):
    """It runs only at compute capability 9.0."""

    name: ClassVar[str] = "hopper"

    registers: int
    """For each thread at launch. This decides how many programs share an SM."""

    @property
    def boxes(self) -> tuple[int, int]:
        """The tokens in one TMA box of the tile's first band, and in one of its second."""
        upper = 1 << self.block_m.bit_length() - 1
        return (upper, self.block_m - upper) if upper < self.block_m else (max(upper // 2, 8), 0)

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return (
            weight.packing == 32
            and weight.bits in ((4,) if weight.in_fp8 else (4, 8))
            and self.split_k <= triton.cdiv(weight.k, 2 * self.block_k)
            and self.can_launch(weight, m)
        )

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        out = weight.new_result(len(x))
        for kernel, columns in self.launches(weight, len(x)):
            kernel.fill(out, columns, x, weight, bias, counters)
        return launch.quantize_carried(out) if weight.gated and weight.in_fp8 else out

    def launches(self, weight: PackedWeight, m: int) -> list[tuple["Hopper", range]]:
        return [(self, range(weight.n))]

    def fill(
        self,
        out: torch.Tensor,
        columns: range,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> None:
        """Compute `columns` of the output: all of them, or without split-K some whole tiles."""
        (m, k), first = x.shape, columns.start
        steps, split_k, partial = self.split(weight, m, steps_at_once=2)
        scales = (partial, partial)  # Not read.
        box, lower_box = self.boxes
        if weight.in_fp8:
            assert m >= box
            assert weight.fp8_scales is not None
            x, row_scales = fp8_tokens.parts(x)
            scales = (row_scales, weight.fp8_scales[first:])
        height, groups = (
            self.block_k * weight.bits // 32,
            triton.cdiv(self.block_k, weight.kernel_group),
        )
        words, affine = weight.words[:, first:], weight.affine.view(torch.int32)[:, first:, 0]
        grid = (triton.cdiv(m, self.block_m), triton.cdiv(len(columns), self.block_n), split_k)
        hopper_kernel[grid](
            _in_boxes(x, box, self.block_k),
            _in_boxes(x, lower_box, self.block_k) if lower_box else None,
            TensorDescriptor.from_tensor(words, [height, self.block_n], _PLAIN),
            TensorDescriptor.from_tensor(affine, [groups, self.block_n], _PLAIN),
            *scales,
            out if bias is None else bias[first:],  # One compiled kernel serves both cases.
            out[:, first // 2 if weight.gated else first :],
            partial,
            counters,
            m,
            weight.n,
            steps,
            2 * triton.cdiv(k, 2 * self.block_k),
            int(bias is not None),
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
            GATED=weight.gated,
            BLOCK_M=self.block_m,
            STAGES=self.stages,
            num_warps=self.warps,
            maxnreg=self.registers,
            launch_pdl=True,
        )


class HopperWaves(Hopper):
    """For tiles that each fill an SM, without split-K.

    Where the last wave of them would leave most SMs idle, tiles of half the height take it.
    """

    name = "hopper-waves"

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return self.split_k == 1 and weight.n % self.block_n == 0 and super().fits(weight, m)

    def launches(self, weight: PackedWeight, m: int) -> list[tuple[Hopper, range]]:
        edge = before_last_wave(*self.tiles(weight, m), gpu.hardware().sms) * self.block_n
        if not edge:
            return super().launches(weight, m)
        halved = replace(self, block_m=self.block_m // 2)
        return [(self, range(edge)), (halved, range(edge, weight.n))]


def _in_boxes(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    swizzled = NVMMASharedLayout(128, 8 * x.element_size(), 2)
    # With one token, the first of the tensor's own strides can be anything.
    return TensorDescriptor(x, list(x.shape), [x.shape[1], 1], [rows, columns], swizzled)
