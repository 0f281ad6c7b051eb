"""The launch settings of the kernels for 8-bit weights that are worth timing."""

from sglang_accel_plugins.kernels.w8a8.gemm import Dequantize, Gated, ScaledMm, SplitK
from sglang_accel_plugins.tuning.plans import Candidates

W8a8Kernel = SplitK | Gated | ScaledMm | Dequantize

MAX_M = 1024
_EDGES = (1, 16, 32, 64, 128, 256, 512, MAX_M)
_TILES = {  # block_m: (block_n, block_k, warps, stages). The last needs the least shared memory.
    16: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    32: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    64: [(64, 256, 4, 4), (128, 128, 4, 4), (64, 128, 4, 4)],
    128: [(64, 256, 4, 4), (64, 128, 4, 4)],
}
_WIDENING_TILES = [(64, 128, 4, 4), (128, 128, 4, 4), (64, 64, 4, 4)]
_SPLITS = (1, 2, 4)
# torch's int8 GEMM takes no scales, so ours serves large M too.
_LARGE_INT8_TILES = [SplitK(256, 128, 128, 8, 3, 1), SplitK(128, 128, 64, 4, 4, 1)]


def candidates(form: str) -> Candidates[W8a8Kernel]:
    return {m: _kernels(m, form) for m in _EDGES}


def _kernels(m: int, form: str) -> list[W8a8Kernel]:
    height = min(max(m, 16), 64 if form == "wide" else 128)
    tiles = _WIDENING_TILES if form == "wide" else _TILES[height]
    if m == MAX_M:  # This range is unbounded, which rules out split-K.
        ours = [SplitK(height, *tiles[-1], 1)]
    else:
        ours = [SplitK(height, *tile, split_k) for tile in tiles for split_k in _SPLITS]
    if form == "int8":
        return [*ours, *(_LARGE_INT8_TILES if m > 128 else ())]
    return [Dequantize(), *ours] if form == "wide" else [Gated(), ScaledMm(), *ours]
