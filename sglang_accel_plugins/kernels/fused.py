"""The product for few rows, where reading the weights is the cost: one fused kernel."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.early import early_start
from sglang_accel_plugins.kernels.fused_kernel import fused_kernel
from sglang_accel_plugins.kernels.packed import PackedWeight, depth_multiple

MAX_SHARED_TILES = 1024


def new_arrivals(device: torch.device) -> torch.Tensor:
    """Counters for programs that share an output tile. The kernel leaves them at zero.

    Products that may run at once, on different streams, each need their own.
    """
    return torch.zeros(MAX_SHARED_TILES, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Tiled:
    """One way to launch a kernel that unpacks as it multiplies."""

    rows: int
    width: int
    depth: int
    warps: int
    stages: int
    splits: int
    """How many programs share each output tile."""

    def tiles(self, weight: PackedWeight, rows: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-weight.width // self.width)

    def can_share(self, weight: PackedWeight, rows: int) -> bool:
        """Whether the counters suffice, and the offsets of the sums fit 32 bits."""
        down, across = self.tiles(weight, rows)
        counted = self.splits == 1 or down * across <= MAX_SHARED_TILES
        return counted and rows * self.splits * weight.width < 1 << 31


class Fused(Tiled):
    name: ClassVar[str] = "fused"
    early: ClassVar[bool] = False

    def fits(self, weight: PackedWeight, rows: int) -> bool:
        return (
            weight.depth % self.depth == 0
            and self.depth % depth_multiple(weight.bits) == 0
            and self.splits <= weight.depth // self.depth
            and weight.words.numel() < 1 << 31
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
        all_steps = depth // self.depth
        steps = triton.cdiv(all_steps, self.splits)
        splits = triton.cdiv(all_steps, steps)
        out = x.new_empty((rows, weight.width))
        partial = x.new_empty((splits, *out.shape) if splits > 1 else 1, dtype=torch.float32)
        fused_kernel[(*self.tiles(weight, rows), splits)](
            x,
            weight.words,
            weight.affine.view(torch.int32),
            out if bias is None else bias,  # One compiled kernel serves both cases.
            out,
            partial,
            arrivals,
            rows,
            weight.width,
            depth,
            steps,
            int(bias is not None),
            BITS=weight.bits,
            KIND=weight.kind,
            GROUP=weight.kernel_group,
            TILE_ROWS=self.rows,
            TILE_WIDTH=self.width,
            TILE_DEPTH=self.depth,
            STAGES=self.stages,
            num_warps=self.warps,
            **early_start(allowed=self.early),
        )
        return out


class EarlyFused(Fused):
    """It fetches its first weights while the kernel before it ends."""

    name = "fused-early"
    early = True
