"""The product on Hopper's own tensor-core instruction, for any number of rows."""

from dataclasses import dataclass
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
        rows, depth = x.shape
        all_steps = 2 * triton.cdiv(depth, 2 * self.depth)
        steps = 2 * triton.cdiv(all_steps, 2 * self.splits)
        splits = triton.cdiv(all_steps, steps)
        out = x.new_empty((rows, weight.width))
        partial = x.new_empty((splits, *out.shape) if splits > 1 else 1, dtype=torch.float32)
        words, groups = self.depth * weight.bits // 32, triton.cdiv(self.depth, weight.kernel_group)
        affine = weight.affine.view(torch.int32).squeeze(2)
        hopper_kernel[(*self.tiles(weight, rows), splits)](
            # Not its own strides: with one row, the first can be anything.
            TensorDescriptor(x, [rows, depth], [depth, 1], [self.rows, self.depth], _SWIZZLED),
            TensorDescriptor.from_tensor(weight.words, [words, self.width], _PLAIN),
            TensorDescriptor.from_tensor(affine, [groups, self.width], _PLAIN),
            out if bias is None else bias,  # One compiled kernel serves both cases.
            out,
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
        return out
