"""The launch settings of our kernels for packed weights that are worth timing."""

from sglang_accel_plugins.kernels.wna16.dequantize import Dequantize
from sglang_accel_plugins.kernels.wna16.hopper import Hopper, HopperWaves
from sglang_accel_plugins.kernels.wna16.mma import Mma
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops.wna16 import Wna16Kernel
from sglang_accel_plugins.quant.prefill import MAX_16_BIT_TOKENS
from sglang_accel_plugins.tuning.plans import Candidates

# The last stands for all larger counts. Only unpacking takes any number of rows.
ROWS: tuple[int, ...] = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 288, 320, 384, 512, 576)
ROWS += (640, 768, 896, 1024, 1152, 1280, 1536, 1792, 2048, 2049)
_MMA_TILES = {  # rows: (width, depth, warps, stages). Shallow tiles serve odd depths.
    8: [(128, 128, 4, 4), (128, 128, 4, 6), (64, 64, 2, 6), (64, 32, 2, 4)],
    16: [(128, 256, 4, 3), (128, 128, 4, 3), (64, 64, 2, 6), (64, 32, 2, 4)],
    32: [(128, 128, 4, 4), (64, 128, 2, 3), (128, 64, 2, 4), (64, 32, 2, 4)],
    64: [(128, 128, 4, 3), (256, 64, 4, 4), (128, 32, 4, 4)],
}
_WHOLE_SM = (128, 64, 8, 4, 168)
# A product that starts in the last one's tail crowds onto the sms that are free first. So
# some tiles have more stages or registers than they need, which lets fewer of them share one.
_HOPPER_TILES = {  # rows: (width, depth, warps, stages, registers). In FP8 they are twice as deep.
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


def candidates(weight: PackedWeight, on_hopper: bool) -> Candidates[Wna16Kernel]:
    """Those that fit this weight."""
    in_fp8 = weight.fp8_scales is not None
    offered = {}
    for m in ROWS:
        if m > MAX_16_BIT_TOKENS or not in_fp8:
            kernels = fitting(_hopper(m, in_fp8), weight, m) if on_hopper else []
            if m <= (8 if kernels else 512):
                kernels += fitting(_fused(m), weight, m)
            offered[m] = kernels + DEQUANTIZE
    return offered


def fitting(kernels: list[Wna16Kernel], weight: PackedWeight, m: int) -> list[Wna16Kernel]:
    return [kernel for kernel in kernels if kernel.fits(weight, m)]


def _fused(m: int) -> list[Wna16Kernel]:
    height = min((h for h in _MMA_TILES if h >= m), default=max(_MMA_TILES))
    return [Mma(height, *tile, split_k) for tile in _MMA_TILES[height] for split_k in _SPLITS]


def _hopper(m: int, in_fp8: bool) -> list[Wna16Kernel]:
    """Past 64 rows, several smaller tiles may fill the GPU better."""
    if m == ROWS[-1]:
        return []
    heights = [h for h in _HOPPER_TILES if 64 <= h <= m <= 9 * h and -m % h <= m / 3]
    kernels: list[Wna16Kernel] = []
    for height in heights or [max(m, 8)]:
        for n, k, warps, stages, registers in _HOPPER_TILES[height]:
            tile = (height, n, k * (2 if in_fp8 else 1), warps, stages)
            most_splits = 8 if m <= 256 else 3
            kernels += [Hopper(*tile, n, registers) for n in _SPLITS if n <= most_splits]
            # Warming up meets every number of its tiles, as long as no range spans more than two.
            if height >= 256:
                kernels.append(HopperWaves(*tile, 1, registers))
    return kernels
