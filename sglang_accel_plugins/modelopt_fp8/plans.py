"""A plan names one kernel for each range of row counts. Here is what it may choose from."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from sglang_accel_plugins.kernels.fp8.products import FewRows, Gated, Library, Unpack
from sglang_accel_plugins.kernels.fp8.reference import Product

Kernel = FewRows | Gated | Library | Unpack
Plan = tuple[Kernel, ...]

BUCKETS = (1, 16, 32, 64, 128, 256, 512, 1024)
"""The most rows that each kernel of a plan serves. The last one serves all larger counts too."""
_NAMES = {FewRows: "few-rows", Gated: "gated", Library: "torch", Unpack: "unpack"}

# Stored plans are checked against these. Add to them freely. Removing one, or changing the
# buckets, needs a migration of users' caches.
_FP8_TILES = {  # rows: (width, depth, warps, stages). The last fits the smallest shared memory.
    16: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    32: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    64: [(64, 256, 4, 4), (128, 128, 4, 4), (64, 128, 4, 4)],
    128: [(64, 256, 4, 4), (64, 128, 4, 4)],
}
_WIDENING_TILES = [(64, 128, 4, 4), (128, 128, 4, 4), (64, 64, 4, 4)]
_SPLITS = (1, 2, 4)
STAND_IN = FewRows(128, *_FP8_TILES[128][-1], 1)
"""For a row count that cuBLAS has no kernel for. Which those are, only trying shows."""


class Shape(NamedTuple):
    """What a plan is made for."""

    width: int
    depth: int
    row_group: int
    column_group: int
    form: str
    dtype: torch.dtype

    @classmethod
    def of(cls, call: Product) -> "Shape":
        form = "wide" if call.x_scale is None else "fp8" if call.gated_scale is None else "gated"
        weight = call.weight
        groups = (weight.row_group, weight.column_group)
        return cls(weight.width, weight.depth, *groups, form, call.dtype)

    def __str__(self) -> str:
        sizes = f"{self.width}x{self.depth}-{self.row_group}x{self.column_group}"
        return f"{sizes}-{self.form}-{str(self.dtype).removeprefix('torch.')}"


@functools.cache
def _offered(rows: int, wide: bool) -> list[Kernel]:
    tile_rows = min(max(rows, 16), 64 if wide else 128)
    tiles = _WIDENING_TILES if wide else _FP8_TILES[tile_rows]
    if rows == BUCKETS[-1]:  # Here it serves only the shapes that nothing else takes.
        few = [FewRows(tile_rows, *tiles[-1], 1)]
    else:
        few = [FewRows(tile_rows, *tile, splits) for tile in tiles for splits in _SPLITS]
    return [Unpack(), *few] if wide else [Gated(), Library(), *few]


def candidates(call: Product) -> list[Kernel]:
    """Every kernel that may serve the bucket that ends at the call's row count."""
    rows = len(call.x)
    return [kernel for kernel in _offered(rows, call.x_scale is None) if kernel.fits(call)]


def spell(kernel: Kernel) -> str:
    """A kernel as it is stored: its name, then its settings."""
    return " ".join([_NAMES[type(kernel)], *map(str, dataclasses.astuple(kernel))])


def write_plan(plan: Plan) -> dict[str, str]:
    return {str(rows): spell(kernel) for rows, kernel in zip(BUCKETS, plan, strict=True)}


def read_plan(stored: object, shape: Shape) -> Plan:
    """The reverse of `write_plan`. Only a kernel that tuning could have tried gets through."""
    if not isinstance(stored, dict):
        raise ValueError("it holds no plan")
    plan = []
    for rows in BUCKETS:
        offered = _offered(rows, shape.form == "wide")
        kernel = next(
            (kernel for kernel in offered if spell(kernel) == stored.get(str(rows))), None
        )
        if kernel is None:
            raise ValueError(f"it names no usable kernel for {rows} rows")
        plan.append(kernel)
    return tuple(plan)
