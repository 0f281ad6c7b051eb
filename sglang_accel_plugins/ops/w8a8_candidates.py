"""The kernels for 8-bit weights that are worth timing, with the heuristic's choice first."""

from sglang_accel_plugins.kernels.cluster import heuristic
from sglang_accel_plugins.kernels.gpu import Hardware
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.w8a8.cluster import Cluster
from sglang_accel_plugins.kernels.w8a8.gemm import Dequantize, Gated, ScaledMm, SplitK
from sglang_accel_plugins.kernels.w8a8.reference import Gemm
from sglang_accel_plugins.ops import splits_to_fill
from sglang_accel_plugins.tuning.plans import Candidates

W8a8Kernel = Cluster | SplitK | Gated | ScaledMm | Dequantize

MAX_M = 1024
_EDGES = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, MAX_M)
_MAX_CLUSTERS = 6
_TILES = {  # block_m: (block_n, block_k, warps, stages). The last needs the least shared memory.
    16: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    32: [(64, 256, 4, 6), (128, 128, 4, 5), (64, 128, 4, 4)],
    64: [(64, 256, 4, 4), (128, 128, 4, 4), (64, 128, 4, 4)],
    128: [(64, 256, 4, 4), (64, 128, 4, 4)],
}
_WIDENING_TILES = [(64, 64, 4, 4), (64, 128, 4, 4), (128, 128, 4, 4)]
_SPLITS = (1, 2, 4)
# torch's int8 GEMM takes no scales, so ours serve large M too.
_LARGE_INT8_TILES = [SplitK(256, 128, 128, 8, 3, 1), SplitK(128, 128, 64, 4, 4, 1)]


def candidates(call: Gemm, gpu: Hardware) -> Candidates[W8a8Kernel]:
    """For calls like this one. Some may not fit."""
    fitting = heuristic.wgmma_tiles(
        Cluster, lambda tile: tile.operands(call) if gpu.is_hopper and tile.fits(call, 1) else None
    )
    # Few tokens leave only reading to do, which narrow tiles spread best. Widening needs warps.
    narrow = {t: each for t, each in fitting.items() if t.block_n == 64 or call.x_scale is None}

    def at(m: int) -> list[W8a8Kernel]:
        # The last range is unbounded, so it gets the tiles that suit far more tokens.
        problem = (8 * m if m == MAX_M else m, call.weight.n, call.weight.k, gpu.sms)
        clusters = heuristic.on_wgmma(narrow if m <= 32 else fitting, *problem)[:_MAX_CLUSTERS]
        ours: list[W8a8Kernel] = [*clusters, *_split_k(call, m, gpu)]
        if call.x_scale is None:
            return (
                [*ours, Dequantize()] if m <= (384 if clusters else 96) else [Dequantize(), *ours]
            )
        if call.x.dtype != FP8:
            return [*ours, *(_LARGE_INT8_TILES if m > 128 else ())]
        theirs: list[W8a8Kernel] = [Gated(), ScaledMm()]
        return ours + theirs if m <= (128 if clusters else 32) else theirs + ours

    return {m: at(m) for m in _EDGES}


def _split_k(call: Gemm, m: int, gpu: Hardware) -> list[SplitK]:
    widens = call.x_scale is None
    height = min(max(1 << (m - 1).bit_length(), 16), 64 if widens else 128)
    kernels = []
    for n, k, warps, stages in _WIDENING_TILES if widens else _TILES[height]:
        at_once = gpu.shared_bytes // (stages * k * (n + height * call.x.element_size()))
        tiles, slots = -(-m // height) * -(-call.weight.n // n), min(at_once, 4) * gpu.sms
        # The last range is unbounded, which rules out split-K.
        splits = [1] if m == MAX_M else splits_to_fill(_SPLITS, tiles, slots)
        # Where one program fills an SM, a second wave would start on an empty pipeline.
        comes_late = at_once == 1 and tiles > slots
        kernels += [(comes_late, SplitK(height, n, k, warps, stages, each)) for each in splits]
    return [kernel for _, kernel in sorted(kernels, key=lambda pair: pair[0])]
