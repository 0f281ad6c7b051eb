"""The product for many rows, where arithmetic is the cost: unpack the weight, then cuBLAS."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.w8a8.gemm import Library, or_stand_in
from sglang_accel_plugins.kernels.w8a8.reference import FP8, Fp8Weight, Product
from sglang_accel_plugins.kernels.wna16.dequantize_kernel import unpack_kernel
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

SCRATCH_LIMIT = 256 << 20  # In 16 bits, a larger matrix is unpacked and multiplied in slabs.


def scratch_bytes(weight: PackedWeight) -> int:
    """The most that a product by `weight` holds unpacked."""
    count = weight.width * weight.depth
    return max(min(2 * count, SCRATCH_LIMIT), 0 if weight.fp8_scales is None else count)


@dataclass(frozen=True)
class Unpack:
    """One way to unpack: the kernel's tile.

    Not into one buffer for all layers: the host runs some of them side by side on two streams.
    """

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
        if in_fp8 := weight.fp8_scales is not None:
            out = or_stand_in(Library(), self.fp8_product(x, weight, bias), arrivals)
        else:
            out = self._in_16_bits(x, weight, bias)
        return launch.gate(out, in_fp8) if weight.gated else out

    def fp8_product(
        self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None
    ) -> Product:
        assert weight.fp8_scales is not None
        codes = x.new_empty((weight.width, weight.depth), dtype=FP8)
        self._fill(codes, weight, 0)
        unpacked = Fp8Weight(codes, weight.fp8_scales[:, None], 1, weight.depth)
        return Product(*fp8_tokens.parts(x), unpacked, bias, weight.affine.dtype)

    def _in_16_bits(
        self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None
    ) -> torch.Tensor:
        rows, depth = x.shape
        step = max(256, SCRATCH_LIMIT // 2 // depth // 256 * 256)
        out = x.new_empty((rows, weight.width))
        scratch = x.new_empty((min(step, weight.width), depth))
        for start in range(0, weight.width, step):
            slab, columns = scratch[: weight.width - start], slice(start, start + step)
            self._fill(slab, weight, start)
            if bias is None:
                torch.mm(x, slab.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, slab.T, out=out[:, columns])
        return out

    def _fill(self, slab: torch.Tensor, weight: PackedWeight, start: int) -> None:
        unpack_kernel[triton.cdiv(weight.depth, self.depth), triton.cdiv(len(slab), self.width)](
            weight.words[:, start:],
            weight.affine[:, start:],
            weight.fp8_scales,
            slab,
            len(slab),
            weight.width,
            weight.depth,
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
            TILE_WIDTH=self.width,
            TILE_DEPTH=self.depth,
            num_warps=self.warps,
        )
