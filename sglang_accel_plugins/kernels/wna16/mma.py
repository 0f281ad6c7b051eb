"""The GEMM for small M, where reading the weights is the cost. It runs on Ampere and later."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.pdl import pdl_options
from sglang_accel_plugins.kernels.split_k import MAX_SPLIT_TILES
from sglang_accel_plugins.kernels.wna16.device_common import NO_SPLIT_BLOCK_M
from sglang_accel_plugins.kernels.wna16.mma_kernel import mma_kernel
from sglang_accel_plugins.kernels.wna16.reference import K_MULTIPLE, PackedWeight


@dataclass(frozen=True)
class Tiled:
    """One way to launch a kernel that dequantizes in registers."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int
    """How many programs share each output tile."""

    def split(
        self, weight: PackedWeight, m: int, steps_at_once: int = 1
    ) -> tuple[int, int, torch.Tensor]:
        """The K tiles for each program, the number of splits, and room for their partial sums."""
        steps = steps_at_once * triton.cdiv(weight.k, self.block_k * steps_at_once * self.split_k)
        split_k = triton.cdiv(weight.k, steps * self.block_k)
        size = (split_k, m, weight.n) if split_k > 1 else 1
        return steps, split_k, weight.affine.new_empty(size, dtype=torch.float32)

    def tiles(self, weight: PackedWeight, m: int) -> tuple[int, int]:
        return -(-m // self.block_m), -(-weight.n // self.block_n)

    def can_launch(self, weight: PackedWeight, m: int) -> bool:
        """Whether split-K has counters and registers enough, and all offsets fit 32 bits."""
        down, across = self.tiles(weight, m)
        counted = self.split_k == 1 or (
            down * across <= MAX_SPLIT_TILES and self.block_m < NO_SPLIT_BLOCK_M
        )
        return counted and self.stages > 1 and m * self.split_k * weight.n < 1 << 31


class Mma(Tiled):
    name: ClassVar[str] = "fused"

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return (
            not weight.in_fp8
            and weight.k % self.block_k == 0
            and self.block_k % K_MULTIPLE == 0
            and self.split_k <= weight.k // self.block_k
            and weight.words.numel() < 1 << 31
            and self.can_launch(weight, m)
        )

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        m, k = x.shape
        steps, split_k, partial = self.split(weight, m)
        out = weight.new_result(m)
        mma_kernel[(*self.tiles(weight, m), split_k)](
            x,
            weight.words,
            weight.affine.view(torch.int32),
            out if bias is None else bias,  # One compiled kernel serves both cases.
            out,
            partial,
            counters,
            m,
            weight.n,
            k,
            steps,
            int(bias is not None),
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
            GATED=weight.gated,
            BLOCK_M=self.block_m,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            STAGES=self.stages,
            num_warps=self.warps,
            **pdl_options(),
        )
        return out
