"""The product for many rows, where arithmetic is the cost: unpack to 16 bits, then cuBLAS."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.kernels.unpack_kernel import unpack_kernel

SCRATCH_LIMIT = 256 << 20  # A larger matrix is unpacked and multiplied in slabs of columns.


def scratch_bytes(weight: PackedWeight) -> int:
    """The most that a product by `weight` holds unpacked."""
    return min(weight.width * weight.depth * 2, SCRATCH_LIMIT)


@dataclass(frozen=True)
class Unpack:
    """One way to unpack: the kernel's tile."""

    name: ClassVar[str] = "unpack"

    width: int
    depth: int
    warps: int

    def fits(self, weight: PackedWeight, rows: int) -> bool:
        return True

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        arrivals: torch.Tensor,
    ) -> torch.Tensor:
        rows, depth = x.shape
        step = max(256, SCRATCH_LIMIT // 2 // depth // 256 * 256)
        out = x.new_empty((rows, weight.width))
        # Not one buffer for all layers: the host runs some of them side by side on two streams.
        scratch = x.new_empty((min(step, weight.width), depth))
        affine = weight.affine.view(torch.int32)
        for start in range(0, weight.width, step):
            slab = scratch[: weight.width - start]
            unpack_kernel[(triton.cdiv(depth, self.depth), triton.cdiv(len(slab), self.width))](
                weight.words[:, start:],
                affine[:, start:],
                slab,
                len(slab),
                weight.width,
                depth,
                BITS=weight.bits,
                KIND=weight.kind,
                GROUP=weight.kernel_group,
                TILE_WIDTH=self.width,
                TILE_DEPTH=self.depth,
                num_warps=self.warps,
            )
            columns = slice(start, start + step)
            if bias is None:
                torch.mm(x, slab.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, slab.T, out=out[:, columns])
        return out
