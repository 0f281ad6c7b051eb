"""Which tiles suit a GEMM, best first. They go by its shape and the number of SMs.

The figures were fitted on an H200, to the layers of Llama-3-8B, Llama-3.2-1B, Phi-3-mini,
Qwen2.5-7B, Qwen3-4B, Qwen3-14B, Gemma-2-27B on two ranks, and Llama-3-70B on four.
benchmarks/heuristic.py tries them on other models.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from sglang_accel_plugins.kernels.cluster.tile import Operands, Tile

T = TypeVar("T", bound=Tile)

_STAGE_CODE_BYTES = 32 << 10
_HEIGHTS = (8, 16, 24, 32, *range(48, 225, 16), 256, 288, 320, 352, 368)
_LAYOUTS = (  # block_n, warps_n, warps_k
    *((64, 4, warps_k) for warps_k in (1, 2, 4)),
    *((128, 8, warps_k) for warps_k in (1, 2)),
    (192, 12, 1),
    (256, 8, 1),
    (256, 16, 1),
    (320, 20, 1),
)
_SPLITS = (1, 2, 3, 4)


def on_mma(kind: Callable[..., T], m: int, n: int, k: int, bits: int, sms: int) -> list[T]:
    """Reading the weights is the cost. So each SM gets one tile, as narrow as that allows."""

    def cost(tile: Tile) -> int:
        """In weights. A stage's wait takes as long as 10,000, and a cluster's sum as 80,000."""
        steps = -(-tile.steps(k) // tile.split_k)
        return steps * (tile.block_n * tile.block_k + 10_000) + 80_000 * (tile.split_k - 1)

    one_wave = [
        kind(m, *layout, split_k)
        for split_k in (1, 2)[:sms]
        for layout in _mma_layouts(m, -(-n // 16 // (sms // split_k)), bits)
    ]
    persistent = [kind(m, block_n, 1024 // bits, 8, 1, 1) for block_n in (256, 128)]
    return sorted(one_wave, key=cost) + persistent


def _mma_layouts(m: int, width: int, bits: int) -> Iterator[tuple[int, int, int, int]]:
    """For `width` times 16 columns. A warp has registers for seven of those."""
    for warps_n in (1, 2, 4):
        if (each := -(-width // warps_n)) > 7 or (warps_n > 1 and each < 2):
            continue
        crowded = (m == 1 and width <= 2) or (warps_n == 4 and each <= 5)
        for warps, slices in itertools.product((16, 8) if crowded else (8,), (2, 1)):
            block_n, block_k = 16 * warps_n * each, 64 * slices * warps // warps_n
            if slices == 1 or (each <= 4 and block_n * block_k * bits // 8 <= _STAGE_CODE_BYTES):
                yield block_n, block_k, warps_n, warps // warps_n
        if warps_n == 1 and each * bits <= 16:  # For a short K.
            yield from ((16 * each, 64 * warps, 1, warps) for warps in (12, 4))


def wgmma_tiles(
    kind: Callable[..., T], operands_if_fit: Callable[[T], Operands | None]
) -> dict[T, Operands]:
    """All that have registers enough, each with the deepest stages of which enough fit."""
    tiles = {}
    for height, (block_n, warps_n, warps_k), split_k in itertools.product(
        _HEIGHTS, _LAYOUTS, _SPLITS
    ):
        for depth in (512, 256, 128, 64):
            tile = kind(height, block_n, depth, warps_n, warps_k, split_k)
            if not tile.has_registers(tile.sums):
                break
            operands = operands_if_fit(tile)
            if operands and _has_depth(tile, operands):
                tiles[tile] = operands
                break
    return tiles


def _has_depth(tile: Tile, operands: Operands) -> bool:
    """Whether it keeps the tensor cores busy, which takes two warpgroups if they dequantize."""
    if operands.instruction != "wgmma-rs":
        return operands.instruction == "wgmma-ss" and tile.stages(operands) >= 4
    is_tall = tile.block_m >= 144 and tile.warps_k == 1 and tile.block_k <= 256
    return tile.warps >= 8 and tile.stages(operands) >= (2 if is_tall else 3)


def on_wgmma(tiles: Mapping[T, Operands], m: int, n: int, k: int, sms: int) -> list[T]:
    """Those of `wgmma_tiles` that are near the fastest."""
    heights = {min(h for h in _HEIGHTS if h * -(-m // each) >= m) for each in _HEIGHTS}
    cycles = {
        tile: _cycles(tile, operands, m, n, k, sms)
        for tile, operands in tiles.items()
        if tile.block_m in heights
    }
    limit = 1.25 * min(cycles.values(), default=0)
    return sorted((tile for tile in cycles if cycles[tile] < limit), key=cycles.__getitem__)


def _cycles(tile: Tile, operands: Operands, m: int, n: int, k: int, sms: int) -> float:
    """An estimate for the SM that finishes last."""
    slots = sms if tile.split_k <= 2 else sms * 7 // 8  # Larger clusters leave some of a GPC idle.
    slowdown = 1 + 0.03 * (tile.stages(operands) < 4) + 0.05 * (tile.bands > 1)
    total = 720.0 * (m > tile.block_m)
    for part, columns in tile.launches(m, n, sms):
        ctas = math.prod(part.tiles(m, len(columns))) * part.split_k
        if ctas > slots and not (part.is_persistent and part.block_m >= min(m, 96)):
            return math.inf
        # Idle SMs are not all lost: they leave their power and bandwidth to the others.
        waves = 0.75 * -(-ctas // slots) + 0.25 * ctas / sms
        stages = -(-part.steps(k) // part.split_k) * _stage_cycles(part, operands)
        epilogue = part.block_m * part.block_n / 1024 * (155 + 285 * (part.split_k > 1))
        total += 4500 + waves * (stages * slowdown + epilogue)
    return total


def _stage_cycles(tile: Tile, operands: Operands) -> float:
    x_bytes = 128 // operands.slice
    for_1024_weights = tile.block_m * x_bytes * 0.17
    if operands.instruction == "wgmma-rs":
        # More warps hide more of dequantizing's latency, and so does a second slice in a stage.
        has_one_slice = tile.block_n * tile.block_k == 16 * operands.slice * tile.warps
        for_1024_weights += (13 if x_bytes == 2 else 21) + (32 + 36 * has_one_slice) / tile.warps
    loads = tile.block_m * tile.block_k * x_bytes / 256 + tile.block_n * operands.column_bytes / 150
    return tile.block_n * tile.block_k / 1024 * for_1024_weights + loads
