"""The product by FP8 or int8 weights with one value in each byte, and the kernels that it has."""

from typing import NamedTuple

import torch

from sglang_accel_plugins.kernels.w8a8.gemm import Dequantize, Gated, ScaledMm, SplitK, or_fallback
from sglang_accel_plugins.kernels.w8a8.reference import Gemm
from sglang_accel_plugins.tuning.plans import Candidates, Plan, pick

W8a8Kernel = SplitK | Gated | ScaledMm | Dequantize

MAX_M = 1024
_ROWS = (1, 16, 32, 64, 128, 256, 512, MAX_M)
_TILES = {  # rows: (width, depth, warps, stages). The last fits the smallest shared memory.
    16: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    32: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    64: [(64, 256, 4, 4), (128, 128, 4, 4), (64, 128, 4, 4)],
    128: [(64, 256, 4, 4), (64, 128, 4, 4)],
}
_WIDENING_TILES = [(64, 128, 4, 4), (128, 128, 4, 4), (64, 64, 4, 4)]
_SPLITS = (1, 2, 4)
# torch's int8 product takes no scales, so ours serves many rows too.
_MANY_INT8_ROWS = [SplitK(256, 128, 128, 8, 3, 1), SplitK(128, 128, 64, 4, 4, 1)]


class Shape(NamedTuple):
    """What a plan is made for."""

    n: int
    k: int
    row_group: int
    column_group: int
    form: str
    dtype: torch.dtype

    @classmethod
    def of(cls, call: Gemm) -> "Shape":
        weight = call.weight
        if weight.codes.dtype == torch.int8:
            form = "int8"
        else:
            form = (
                "wide" if call.x_scale is None else "fp8" if call.gated_scale is None else "gated"
            )
        groups = (weight.row_group, weight.column_group)
        return cls(weight.n, weight.k, *groups, form, call.dtype)

    def __str__(self) -> str:
        sizes = f"{self.n}x{self.k}-{self.row_group}x{self.column_group}"
        return f"{sizes}-{self.form}-{str(self.dtype).removeprefix('torch.')}"


PLANS: dict[Shape, Plan[W8a8Kernel]] = {}  # Filled in warm-up, and never after it.


def candidates(form: str) -> Candidates[W8a8Kernel]:
    return {m: _kernels(m, form) for m in _ROWS}


def _kernels(m: int, form: str) -> list[W8a8Kernel]:
    height = min(max(m, 16), 64 if form == "wide" else 128)
    tiles = _WIDENING_TILES if form == "wide" else _TILES[height]
    if m == MAX_M:  # Here it serves only the shapes that nothing else takes.
        few = [SplitK(height, *tiles[-1], 1)]
    else:
        few = [SplitK(height, *tile, split_k) for tile in tiles for split_k in _SPLITS]
    if form == "int8":
        return [*few, *(_MANY_INT8_ROWS if m > 128 else ())]
    return [Dequantize(), *few] if form == "wide" else [Gated(), ScaledMm(), *few]


def multiply(call: Gemm, counters: torch.Tensor) -> torch.Tensor:
    if not len(call.x):
        return call.new_result()
    return or_fallback(pick(PLANS[Shape.of(call)], len(call.x)), call, counters)
