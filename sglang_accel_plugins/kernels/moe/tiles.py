"""Choose the tiles of the grouped GEMMs, by how many tokens an average expert gets."""

from typing import NamedTuple

from sglang_accel_plugins.kernels.split_k import MAX_SPLIT_TILES
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight


class Tile(NamedTuple):
    block_m: int
    short_m: int
    """A lower height for a tile that needs no more, or 0."""
    block_n: int
    block_k: int
    warps: int
    stages: int
    span: int
    """How many tiles of N a program computes in a row. That hides the start of a short K loop."""
    wgmma: int
    """How many steps of `wgmma` are in flight. With 0 it uses `mma`, which every GPU has."""
    registers: int
    consumers: int = 1
    """With 2, each has `block_n` columns and four warps, and four more warps copy for both."""


class Tiles(NamedTuple):
    gate_up: Tile
    down: Tile
    sorts: bool = True
    """If not, each slot is a tile by itself. That saves two launches, where slots rarely meet."""


_UNSORTED = Tiles(
    Tile(8, 0, 64, 256, 2, 4, 1, 0, 128), Tile(8, 0, 128, 128, 4, 6, 1, 0, 128), False
)
_FEW = Tiles(Tile(8, 0, 128, 128, 4, 3, 1, 0, 128), Tile(8, 0, 128, 128, 4, 2, 1, 0, 128))
# By whether the GPU is a Hopper and the activations are FP8, then by the most tokens for an expert.
# The last serves any number. The general ones fit 99 KiB of shared memory.
_SORTED = {
    (True, False): {
        4: _FEW,
        22: Tiles(Tile(32, 16, 128, 128, 4, 3, 1, 1, 128), Tile(32, 16, 128, 128, 4, 2, 2, 1, 128)),
        23: Tiles(Tile(128, 64, 128, 64, 4, 4, 1, 2, 255), Tile(128, 64, 128, 64, 4, 4, 4, 2, 255)),
    },
    (True, True): {
        22: Tiles(Tile(32, 16, 128, 128, 4, 3, 1, 1, 128), Tile(32, 16, 128, 128, 4, 2, 2, 1, 128)),
        160: Tiles(
            Tile(128, 64, 64, 128, 4, 2, 1, 1, 128), Tile(128, 64, 64, 128, 4, 2, 2, 1, 128)
        ),
        161: Tiles(
            Tile(256, 128, 128, 128, 8, 4, 1, 2, 255), Tile(256, 128, 128, 128, 8, 4, 4, 2, 255)
        ),
    },
    (False, False): {
        4: _FEW,
        5: Tiles(Tile(64, 16, 128, 64, 4, 3, 1, 0, 168), Tile(64, 16, 128, 64, 4, 3, 2, 0, 168)),
    },
    (False, True): {
        1: Tiles(Tile(64, 16, 128, 128, 4, 3, 1, 0, 255), Tile(64, 16, 128, 128, 4, 3, 2, 0, 255)),
    },
}


def choose(down: PackedWeight, tokens: int, top_k: int, all_experts: int, on_hopper: bool) -> Tiles:
    by_load, load = _SORTED[on_hopper, down.in_fp8], tokens * top_k / all_experts
    tiles = by_load[next((most for most in by_load if load <= most), max(by_load))]
    has_counters = tokens * -(-down.n // _UNSORTED.down.block_n) <= MAX_SPLIT_TILES
    if (tokens == 1 or load <= 0.5) and has_counters and not down.in_fp8:
        tiles = _UNSORTED
    if down.bits == 8:  # As many bytes in a stage.
        gate_up, of_down = (each._replace(block_k=max(each.block_k // 2, 64)) for each in tiles[:2])
        tiles = Tiles(gate_up, of_down, tiles.sorts)
    return tiles
