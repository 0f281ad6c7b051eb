"""The kernels for packed weights that are worth timing, with the heuristic's choice first."""

from sglang_accel_plugins.kernels.cluster import heuristic
from sglang_accel_plugins.kernels.gpu import Hardware
from sglang_accel_plugins.kernels.wna16.cluster import MAX_MMA_TOKENS, Cluster
from sglang_accel_plugins.kernels.wna16.dequantize import Dequantize
from sglang_accel_plugins.kernels.wna16.gemlite import gemlite_candidates
from sglang_accel_plugins.kernels.wna16.hopper import Hopper, HopperWaves
from sglang_accel_plugins.kernels.wna16.mma import Mma
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, splits_to_fill
from sglang_accel_plugins.ops.wna16 import Wna16Kernel
from sglang_accel_plugins.tuning.plans import Candidates

# The largest M of each range. The last range is unbounded, and only `Dequantize` takes any M.
EDGES: tuple[int, ...] = (1, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
EDGES += (288, 320, 352, 384, 448, 512, 576, 640, 704, 768, 896, 1024, 1152, 1280, 1408, 1472)
EDGES += (1536, 1664, 1792, 1920, 2048, 2304, 2560, 2816, 3072, 3328, 3584, 4096, 4097)
_MAX_CLUSTERS = 10
_MAX_CLUSTER_TOKENS_IN_FP8 = 2816
_MAX_MMA_KERNEL_TOKENS = 256
"""About where `Mma`'s arithmetic takes as long as dequantizing. By their data sheets, that is
between 170 and 290 tokens on an A100, an H200, a B200 and an RTX 4090."""
_MMA_TILES = {  # block_m: (block_n, block_k, warps, stages). A small block_k serves odd K.
    8: [(128, 128, 4, 4), (128, 128, 4, 6), (64, 64, 2, 6), (64, 32, 2, 4)],
    16: [(128, 128, 4, 3), (128, 256, 4, 3), (64, 64, 2, 6), (64, 32, 2, 4)],
    32: [(128, 128, 4, 4), (64, 128, 2, 3), (128, 64, 2, 4), (64, 32, 2, 4)],
    64: [(128, 128, 4, 3), (256, 64, 4, 4), (128, 32, 4, 4)],
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
DEQUANTIZE: list[Wna16Kernel] = [Dequantize(32, 128, 2), Dequantize(32, 256, 4)]


def candidates(
    weight: PackedWeight, gpu: Hardware, with_gemlite: bool = False
) -> Candidates[Wna16Kernel]:
    """Those that fit this weight."""
    fitting = heuristic.wgmma_tiles(
        Cluster,
        lambda tile: tile.operands(weight) if gpu.is_hopper and tile.fits(weight, 1) else None,
    )

    def for_hopper(m: int) -> list[Wna16Kernel]:
        if m <= MAX_MMA_TOKENS:
            tiles = heuristic.on_mma(Cluster, m, weight.n, weight.k, weight.bits, gpu.sms)
        else:
            tiles = heuristic.on_wgmma(fitting, m, weight.n, weight.k, gpu.sms)
        return [*tiles[:_MAX_CLUSTERS], *_hopper(m, weight.in_fp8)]

    def at(m: int) -> list[Wna16Kernel]:
        ours = for_hopper(m) if gpu.is_hopper and m < EDGES[-1] else []
        if ours := [kernel for kernel in ours if kernel.fits(weight, m)]:
            goes_first = m <= _MAX_CLUSTER_TOKENS_IN_FP8 or not weight.in_fp8
        else:
            ours = _mma(weight, m, gpu) if m <= 2 * _MAX_MMA_KERNEL_TOKENS else []
            goes_first = m <= _MAX_MMA_KERNEL_TOKENS
        kernels = ours + DEQUANTIZE if goes_first else DEQUANTIZE + ours
        theirs = gemlite_candidates(m) if with_gemlite else []
        return [kernel for kernel in (*kernels, *theirs) if kernel.fits(weight, m)]

    return {m: at(m) for m in EDGES if m > MAX_16_BIT_TOKENS or not weight.in_fp8}


def _mma(weight: PackedWeight, m: int, gpu: Hardware) -> list[Wna16Kernel]:
    height = min((h for h in _MMA_TILES if h >= m), default=max(_MMA_TILES))
    kernels: list[Wna16Kernel] = []
    for n, k, warps, stages in _MMA_TILES[height]:
        # The tenth is for scales and offsets.
        if 1.1 * stages * k * (n * weight.bits // 8 + 2 * height) <= gpu.shared_bytes:
            tiles = -(-m // height) * -(-weight.n // n)
            splits = splits_to_fill(_SPLITS, tiles, 16 * gpu.sms // warps)
            kernels += [Mma(height, n, k, warps, stages, split_k) for split_k in splits]
    return kernels


def _hopper(m: int, in_fp8: bool) -> list[Wna16Kernel]:
    """The Gluon kernel keeps up with the cluster GEMM on the tallest tiles."""
    return [
        kind(height, 128, 128 if in_fp8 else 64, 8, 4, 1, 168)
        for height in (256, 288, 320)
        if height <= m <= 9 * height and -m % height <= m / 3
        for kind in (Hopper, HopperWaves)
    ]
