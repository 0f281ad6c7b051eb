"""A plan names one kernel for each range of row counts. Here is what it may choose from."""

import dataclasses
import functools
from typing import NamedTuple

from sglang_accel_plugins.gemlite.library import GemliteGemm, GemliteGemv
from sglang_accel_plugins.kernels.fused import Fused
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.kernels.unpack import Unpack

Kernel = Fused | Unpack | GemliteGemv | GemliteGemm
Plan = tuple[Kernel, ...]

BUCKETS = (1, 8, 16, 32, 64, 128, 192, 256, 512, 1024)
"""The most rows that each kernel of a plan serves. The last one serves all larger counts too."""
NAMES = {Fused: "fused", Unpack: "unpack", GemliteGemv: "gemlite-gemv", GemliteGemm: "gemlite-gemm"}

# Stored plans are checked against these. Add to them freely. Removing one, or changing the
# buckets, needs a migration of users' caches.
_FUSED_TILES = {  # rows: (width, depth, warps, stages). Shallow tiles serve odd depths.
    8: [(128, 128, 4, 4), (64, 64, 2, 6), (64, 32, 2, 4)],
    16: [(128, 256, 4, 3), (128, 128, 4, 3), (64, 64, 2, 6), (64, 32, 2, 4)],
    32: [(128, 128, 4, 4), (64, 128, 2, 3), (128, 64, 2, 4), (64, 32, 2, 4)],
    64: [(128, 128, 4, 3), (256, 64, 4, 4), (128, 32, 4, 4)],
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_UNPACK = [Unpack(32, 256, 4), Unpack(64, 128, 4)]


class Shape(NamedTuple):
    """What a plan is made for."""

    width: int
    depth: int
    packing: int
    bits: int
    group: int

    @classmethod
    def of(cls, weight: PackedWeight) -> "Shape":
        return cls(weight.width, weight.depth, weight.packing, weight.bits, weight.group)

    def __str__(self) -> str:
        return f"{self.width}x{self.depth}-{self.packing}-{self.bits}-{self.group}"


@functools.cache
def candidates(rows: int) -> tuple[Kernel, ...]:
    """Every kernel that may serve the bucket that ends at `rows`."""
    if rows == BUCKETS[-1]:
        return tuple(_UNPACK)
    tile_rows = min(max(rows, 8), 64)
    kernels: list[Kernel] = [
        Fused(tile_rows, *tile, splits) for tile in _FUSED_TILES[tile_rows] for splits in _SPLITS
    ]
    if rows == 1:
        kernels += [GemliteGemv(128, 16, 1), GemliteGemv(256, 32, 2)]
    elif rows <= 64:
        kernels.append(GemliteGemm(max(rows, 16), 64, 64, 8))
    return (*kernels, *_UNPACK)


def spell(kernel: Kernel) -> str:
    """A kernel as it is stored: its name, then its settings."""
    return " ".join([NAMES[type(kernel)], *map(str, dataclasses.astuple(kernel))])


def write_plan(plan: Plan) -> dict[str, str]:
    return {str(rows): spell(kernel) for rows, kernel in zip(BUCKETS, plan, strict=True)}


def read_plan(stored: object, weight: PackedWeight) -> Plan:
    """The reverse of `write_plan`. Only a kernel that tuning could have chosen gets through."""
    if not isinstance(stored, dict):
        raise ValueError("it holds no plan")
    plan = []
    for rows in BUCKETS:
        name = stored.get(str(rows))
        kernel = next((kernel for kernel in candidates(rows) if spell(kernel) == name), None)
        if kernel is None or not kernel.fits(weight, rows):
            raise ValueError(f"it names no usable kernel for {rows} rows")
        plan.append(kernel)
    return tuple(plan)
