"""The launch settings of our kernels for packed weights that are worth timing."""

from sglang_accel_plugins.kernels.fused import Fused
from sglang_accel_plugins.kernels.hopper import Hopper, HopperWaves
from sglang_accel_plugins.kernels.unpack import Unpack
from sglang_accel_plugins.products.packed import PackedKernel

_FUSED_TILES = {  # rows: (width, depth, warps, stages). Shallow tiles serve odd depths.
    8: [(128, 128, 4, 4), (64, 64, 2, 6), (64, 32, 2, 4)],
    16: [(128, 256, 4, 3), (128, 128, 4, 3), (64, 64, 2, 6), (64, 32, 2, 4)],
    32: [(128, 128, 4, 4), (64, 128, 2, 3), (128, 64, 2, 4), (64, 32, 2, 4)],
    64: [(128, 128, 4, 3), (256, 64, 4, 4), (128, 32, 4, 4)],
}
_HOPPER_TILES = {  # rows: (width, depth, warps, stages, registers)
    8: [(64, 128, 4, 6, 80)],
    16: [(64, 128, 4, 4, 80), (128, 64, 4, 6, 80)],
    32: [(64, 128, 4, 4, 80), (128, 64, 4, 6, 80), (64, 64, 4, 6, 64)],
    64: [(64, 128, 4, 4, 128), (128, 64, 4, 6, 128)],
    128: [(64, 64, 4, 4, 128), (128, 64, 4, 4, 128), (128, 64, 8, 4, 168)],
    256: [(128, 64, 8, 4, 168)],
}
# Warming up meets every number of its tiles, as long as no range of a plan spans more than two.
_WAVES = HopperWaves(256, 128, 64, 8, 4, 1, 168)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
UNPACK: list[PackedKernel] = [Unpack(32, 256, 4), Unpack(64, 128, 4)]


def fused_kernels(rows: int, kind: type[Fused]) -> list[PackedKernel]:
    height = min(max(rows, 8), 64)
    return [kind(height, *tile, splits) for tile in _FUSED_TILES[height] for splits in _SPLITS]


def hopper_kernels(rows: int) -> list[PackedKernel]:
    """Past 64 rows, a smaller tile may waste less, or fill the GPU better."""
    heights = (
        [max(rows, 8)] if rows <= 64 else [h for h in (64, 128, 256) if h < 2 * rows <= 16 * h]
    )
    kernels: list[PackedKernel] = [
        Hopper(height, width, depth, warps, stages, splits, registers)
        for height in heights
        for width, depth, warps, stages, registers in _HOPPER_TILES[height]
        for splits in _SPLITS
        if splits <= (8 if rows <= 256 else 2)
    ]
    return kernels + ([_WAVES] if rows > 256 else [])
