"""The product by FP8 or int8 weights with one value in each byte, and the kernels that it has."""

from typing import NamedTuple

import torch

from sglang_accel_plugins.kernels.w8a8.gemm import FewRows, Gated, Library, Unpack, or_stand_in
from sglang_accel_plugins.kernels.w8a8.reference import Product
from sglang_accel_plugins.tuning.plans import Choices, Plan, pick

EightBitKernel = FewRows | Gated | Library | Unpack

MOST_ROWS = 1024
_ROWS = (1, 16, 32, 64, 128, 256, 512, MOST_ROWS)
_TILES = {  # rows: (width, depth, warps, stages). The last fits the smallest shared memory.
    16: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    32: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    64: [(64, 256, 4, 4), (128, 128, 4, 4), (64, 128, 4, 4)],
    128: [(64, 256, 4, 4), (64, 128, 4, 4)],
}
_WIDENING_TILES = [(64, 128, 4, 4), (128, 128, 4, 4), (64, 64, 4, 4)]
_SPLITS = (1, 2, 4)
# torch's int8 product takes no scales, so ours serves many rows too.
_MANY_INT8_ROWS = [FewRows(256, 128, 128, 8, 3, 1), FewRows(128, 128, 64, 4, 4, 1)]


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
        weight = call.weight
        if weight.codes.dtype == torch.int8:
            form = "int8"
        else:
            form = (
                "wide" if call.x_scale is None else "fp8" if call.gated_scale is None else "gated"
            )
        groups = (weight.row_group, weight.column_group)
        return cls(weight.width, weight.depth, *groups, form, call.dtype)

    def __str__(self) -> str:
        sizes = f"{self.width}x{self.depth}-{self.row_group}x{self.column_group}"
        return f"{sizes}-{self.form}-{str(self.dtype).removeprefix('torch.')}"


PLANS: dict[Shape, Plan[EightBitKernel]] = {}  # Filled in warm-up, and never after it.


def choices(form: str) -> Choices[EightBitKernel]:
    return {rows: _kernels(rows, form) for rows in _ROWS}


def _kernels(rows: int, form: str) -> list[EightBitKernel]:
    height = min(max(rows, 16), 64 if form == "wide" else 128)
    tiles = _WIDENING_TILES if form == "wide" else _TILES[height]
    if rows == MOST_ROWS:  # Here it serves only the shapes that nothing else takes.
        few = [FewRows(height, *tiles[-1], 1)]
    else:
        few = [FewRows(height, *tile, splits) for tile in tiles for splits in _SPLITS]
    if form == "int8":
        return [*few, *(_MANY_INT8_ROWS if rows > 128 else ())]
    return [Unpack(), *few] if form == "wide" else [Gated(), Library(), *few]


def multiply(call: Product, arrivals: torch.Tensor) -> torch.Tensor:
    if not len(call.x):
        return call.new_result()
    return or_stand_in(pick(PLANS[Shape.of(call)], len(call.x)), call, arrivals)
