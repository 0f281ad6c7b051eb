"""The product for few rows, where reading the weights is the cost: one fused kernel."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.pdl import pdl_options
from sglang_accel_plugins.kernels.wna16.device_common import NO_SPLIT_BLOCK_M
from sglang_accel_plugins.kernels.wna16.mma_kernel import mma_kernel
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, k_multiple

MAX_SPLIT_TILES = 1024


def new_tile_counters(device: torch.device) -> torch.Tensor:
    """Counters for programs that share an output tile. The kernel leaves them at zero.

    Products that may run at once, on different streams, each need their own.
    """
    return torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Tiled:
    """One way to launch a kernel that unpacks as it multiplies."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int
    """How many programs share each output tile."""

    def share(
        self, weight: PackedWeight, m: int, steps_at_once: int = 1
    ) -> tuple[int, int, torch.Tensor]:
        """The steps of the depth for each program, the splits that this makes, and their sums."""
        steps = steps_at_once * triton.cdiv(weight.k, self.block_k * steps_at_once * self.split_k)
        split_k = triton.cdiv(weight.k, steps * self.block_k)
        size = (split_k, m, weight.n) if split_k > 1 else 1
        return steps, split_k, weight.affine.new_empty(size, dtype=torch.float32)

    def tiles(self, weight: PackedWeight, m: int) -> tuple[int, int]:
        return -(-m // self.block_m), -(-weight.n // self.block_n)

    def can_split(self, weight: PackedWeight, m: int) -> bool:
        """Whether counters and registers suffice, and the offsets of the sums fit 32 bits."""
        down, across = self.tiles(weight, m)
        counted = self.split_k == 1 or (
            down * across <= MAX_SPLIT_TILES and self.block_m < NO_SPLIT_BLOCK_M
        )
        return counted and m * self.split_k * weight.n < 1 << 31


class Mma(Tiled):
    name: ClassVar[str] = "fused"

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return (
            weight.fp8_scales is None
            and weight.k % self.block_k == 0
            and self.block_k % k_multiple(weight.bits) == 0
            and self.split_k <= weight.k // self.block_k
            and weight.words.numel() < 1 << 31
            and self.can_split(weight, m)
        )

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        m, k = x.shape
        steps, split_k, partial = self.share(weight, m)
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
