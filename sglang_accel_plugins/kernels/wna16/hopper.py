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
        upper = 1 << self.block_m.bit_length() - 1
        return (upper, self.block_m - upper) if upper < self.block_m else (max(upper // 2, 8), 0)

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return (
            weight.packing == 32
            and weight.bits in ((4, 8) if weight.fp8_scales is None else (4,))
            and self.split_k <= triton.cdiv(weight.k, 2 * self.block_k)
            and self.can_split(weight, m)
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
        return launch.quantize(out) if weight.gated and weight.fp8_scales is not None else out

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
        """All columns, or without splits, some whole tiles of them."""
        (m, k), first = x.shape, columns.start
        steps, split_k, partial = self.share(weight, m, steps_at_once=2)
        scales = (partial, partial)  # Not read.
        box, lower_box = self.boxes
        if weight.fp8_scales is not None:
            assert m >= box
            x, row_scales = fp8_tokens.parts(x)
            scales = (row_scales, weight.fp8_scales[first:])
        height, groups = (
            self.block_k * weight.bits // 32,
            triton.cdiv(self.block_k, weight.kernel_group),
        )
        words, affine = weight.words[:, first:], weight.affine.view(torch.int32)[:, first:, 0]
        hopper_kernel[
            triton.cdiv(m, self.block_m), triton.cdiv(len(columns), self.block_n), split_k
        ](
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
    """For tiles that each fill a processor, without splits.

    Where the last wave of them would leave most sms idle, tiles of half the height take it.
    """

    name = "hopper-waves"

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return weight.n % self.block_n == 0 and super().fits(weight, m)

    def launches(self, weight: PackedWeight, m: int) -> list[tuple[Hopper, range]]:
        sms = sm_count(weight.words.device)
        down, across = self.tiles(weight, m)
        whole = down * across // sms * sms // down
        if whole in (0, across) or 2 * down * (across - whole) > sms:
            return super().launches(weight, m)
        edge, halved = whole * self.block_n, replace(self, block_m=self.block_m // 2)
        return [(self, range(edge)), (halved, range(edge, weight.n))]


def _in_boxes(x: torch.Tensor, m: int, columns: int) -> TensorDescriptor:
    swizzled = NVMMASharedLayout(128, 8 * x.element_size(), 2)
    # Not its own strides: with one row, the first can be anything.
    return TensorDescriptor(x, list(x.shape), [x.shape[1], 1], [m, columns], swizzled)


@functools.cache
def sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
