"""The GEMM for large M, where arithmetic is the cost: dequantize the weight, then call cuBLAS."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.w8a8.gemm import ScaledMm, or_fallback
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm
from sglang_accel_plugins.kernels.wna16.dequantize_kernel import dequantize_kernel
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

SCRATCH_LIMIT = 256 << 20  # In 16 bits, a larger matrix is dequantized and multiplied in slabs.


def scratch_bytes(weight: PackedWeight) -> int:
    """The most memory that the dequantized weight takes."""
    count = weight.n * weight.k
    return max(min(2 * count, SCRATCH_LIMIT), count if weight.in_fp8 else 0)


@dataclass(frozen=True)
class Dequantize:
    """The tile of the dequantizing kernel.

    Layers do not share a buffer for its result, since the host runs some on two streams at once.
    """

    name: ClassVar[str] = "unpack"

    block_n: int
    block_k: int
    warps: int

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return True

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        if weight.in_fp8:
            out = or_fallback(ScaledMm(), self.fp8_gemm(x, weight, bias), counters)
        else:
            out = self._in_16_bits(x, weight, bias)
        return launch.silu_mul(out, carried=weight.in_fp8) if weight.gated else out

    def fp8_gemm(self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> Gemm:
        assert weight.fp8_scales is not None
        codes = x.new_empty((weight.n, weight.k), dtype=FP8)
        self._fill(codes, weight, 0)
        rounded = ByteWeight(codes, weight.fp8_scales[:, None], 1, weight.k)
        return Gemm(*fp8_tokens.parts(x), rounded, bias, weight.affine.dtype)

    def _in_16_bits(
        self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None
    ) -> torch.Tensor:
        m, k = x.shape
        step = max(256, SCRATCH_LIMIT // 2 // k // 256 * 256)
        out = x.new_empty((m, weight.n))
        scratch = x.new_empty((min(step, weight.n), k))
        for start in range(0, weight.n, step):
            slab, columns = scratch[: weight.n - start], slice(start, start + step)
            self._fill(slab, weight, start)
            if bias is None:
                torch.mm(x, slab.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, slab.T, out=out[:, columns])
        return out

    def _fill(self, slab: torch.Tensor, weight: PackedWeight, start: int) -> None:
        grid = (triton.cdiv(weight.k, self.block_k), triton.cdiv(len(slab), self.block_n))
        dequantize_kernel[grid](
            weight.words[:, start:],
            weight.affine[:, start:],
            weight.fp8_scales if weight.in_fp8 else None,
            slab,
            len(slab),
            weight.n,
            weight.k,
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            num_warps=self.warps,
        )
