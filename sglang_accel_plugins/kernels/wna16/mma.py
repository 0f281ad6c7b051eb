"""The product for few rows, where reading the weights is the cost: one fused kernel."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton

from sglang_accel_plugins.kernels.pdl import early_start
from sglang_accel_plugins.kernels.wna16.device_common import UNSHARED_ROWS
from sglang_accel_plugins.kernels.wna16.mma_kernel import fused_kernel
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, depth_multiple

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

    def share(
        self, weight: PackedWeight, rows: int, steps_at_once: int = 1
    ) -> tuple[int, int, torch.Tensor]:
        """The steps of the depth for each program, the splits that this makes, and their sums."""
        steps = steps_at_once * triton.cdiv(weight.depth, self.depth * steps_at_once * self.splits)
        splits = triton.cdiv(weight.depth, steps * self.depth)
        size = (splits, rows, weight.width) if splits > 1 else 1
        return steps, splits, weight.affine.new_empty(size, dtype=torch.float32)

    def tiles(self, weight: PackedWeight, rows: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-weight.width // self.width)

    def can_share(self, weight: PackedWeight, rows: int) -> bool:
        """Whether counters and registers suffice, and the offsets of the sums fit 32 bits."""
        down, across = self.tiles(weight, rows)
        counted = self.splits == 1 or (
            down * across <= MAX_SHARED_TILES and self.rows < UNSHARED_ROWS
        )
        return counted and rows * self.splits * weight.width < 1 << 31


class Fused(Tiled):
    name: ClassVar[str] = "fused"

    def fits(self, weight: PackedWeight, rows: int) -> bool:
        return (
            weight.fp8_scales is None
            and weight.depth % self.depth == 0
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
        steps, splits, partial = self.share(weight, rows)
        out = weight.new_result(rows)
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
            GATED=weight.gated,
            TILE_ROWS=self.rows,
            TILE_WIDTH=self.width,
            TILE_DEPTH=self.depth,
            STAGES=self.stages,
            num_warps=self.warps,
            **early_start(),
        )
        return out
