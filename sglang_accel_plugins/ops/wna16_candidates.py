"""The launch settings of the kernels for packed weights that are worth timing."""

from collections.abc import Sequence

from sglang_accel_plugins.kernels.wna16.dequantize import Dequantize
from sglang_accel_plugins.kernels.wna16.gemlite import gemlite_candidates
from sglang_accel_plugins.kernels.wna16.hopper import Hopper, HopperWaves
from sglang_accel_plugins.kernels.wna16.mma import Mma
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.ops.wna16 import Wna16Kernel
from sglang_accel_plugins.tuning.plans import Candidates

# The largest M of each range. The last range is unbounded, and only `Dequantize` takes any M.
EDGES: tuple[int, ...] = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 288, 320, 384, 512, 576)
EDGES += (640, 768, 896, 1024, 1152, 1280, 1536, 1792, 2048, 2049)
_MMA_TILES = {  # block_m: (block_n, block_k, warps, stages). A small block_k serves odd K.
    8: [(128, 128, 4, 4), (128, 128, 4, 6), (64, 64, 2, 6), (64, 32, 2, 4)],
    16: [(128, 256, 4, 3), (128, 128, 4, 3), (64, 64, 2, 6), (64, 32, 2, 4)],
    32: [(128, 128, 4, 4), (64, 128, 2, 3), (128, 64, 2, 4), (64, 32, 2, 4)],
    64: [(128, 128, 4, 3), (256, 64, 4, 4), (128, 32, 4, 4)],
}
_WHOLE_SM = (128, 64, 8, 4, 168)
# With PDL, a GEMM's programs crowd onto the SMs that the GEMM before it leaves first. So some tiles
# take more stages or registers than they need, which lets fewer of them share an SM.
_HOPPER_TILES = {  # block_m: (block_n, block_k, warps, stages, registers). FP8 doubles block_k.
    8: [(64, 128, 4, 6, 80)],
    16: [(64, 128, 4, 4, 80), (128, 64, 4, 6, 80), (64, 128, 4, 8, 128)],
    32: [
        (64, 128, 4, 4, 80),
        (128, 64, 4, 6, 80),
        (64, 64, 4, 6, 64),
        (64, 128, 4, 8, 128),
        (128, 64, 4, 8, 128),
    ],
    48: [(64, 128, 4, 4, 80), (128, 64, 4, 6, 128), (64, 128, 4, 6, 128)],
    64: [(64, 128, 4, 4, 128), (128, 64, 4, 6, 128), (64, 128, 4, 6, 128)],
    96: [(64, 128, 4, 4, 128), (128, 64, 4, 4, 128)],
    128: [(64, 64, 4, 4, 128), (128, 64, 4, 4, 128), _WHOLE_SM, (64, 64, 4, 7, 128)],
    160: [(64, 64, 4, 4, 128), (64, 64, 4, 6, 128)],
    192: [(64, 64, 4, 4, 128), (64, 64, 4, 3, 128), (64, 64, 4, 5, 128)],
    256: [_WHOLE_SM],
    288: [_WHOLE_SM],
    320: [_WHOLE_SM],
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
DEQUANTIZE: list[Wna16Kernel] = [Dequantize(32, 256, 4), Dequantize(32, 128, 2)]


def candidates(
    weight: PackedWeight, on_hopper: bool, with_gemlite: bool = False
) -> Candidates[Wna16Kernel]:
    """Those that fit this weight."""

    def fitting(kernels: Sequence[Wna16Kernel], m: int) -> list[Wna16Kernel]:
        return [kernel for kernel in kernels if kernel.fits(weight, m)]

    offered = {}
    for m in EDGES:
        if m > MAX_16_BIT_TOKENS or not weight.in_fp8:
            kernels = fitting(_hopper(m, weight.in_fp8), m) if on_hopper else []
            if m <= (8 if kernels else 512):
                kernels += fitting(_mma(m), m)
            theirs = fitting(gemlite_candidates(m), m) if with_gemlite else []
            offered[m] = kernels + DEQUANTIZE + theirs
    return offered


def _mma(m: int) -> list[Wna16Kernel]:
    height = min((h for h in _MMA_TILES if h >= m), default=max(_MMA_TILES))
    return [Mma(height, *tile, split_k) for tile in _MMA_TILES[height] for split_k in _SPLITS]


def _hopper(m: int, in_fp8: bool) -> list[Wna16Kernel]:
    """Past 64 tokens, several smaller tiles may fill the GPU better."""
    if m == EDGES[-1]:
        return []
    heights = [h for h in _HOPPER_TILES if 64 <= h <= m <= 9 * h and -m % h <= m / 3]
    kernels: list[Wna16Kernel] = []
    for height in heights or [max(m, 8)]:
        for n, k, warps, stages, registers in _HOPPER_TILES[height]:
            tile = (height, n, k * (2 if in_fp8 else 1), warps, stages)
            max_splits = 8 if m <= 256 else 3
            kernels += [Hopper(*tile, n, registers) for n in _SPLITS if n <= max_splits]
            # Validating both ends of a range compiles both its tile heights, if the range
            # spans at most two numbers of M tiles.
            if height >= 256:
                kernels.append(HopperWaves(*tile, 1, registers))
    return kernels
