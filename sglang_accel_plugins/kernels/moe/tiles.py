"""Choose the tiles of the grouped GEMMs, by how many tokens an average expert gets."""

from math import inf
from typing import NamedTuple

from sglang_accel_plugins.kernels.split_k import MAX_SPLIT_TILES
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight


class Tile(NamedTuple):
    block_m: int
    """A power of two, or for `wgmma` the sum of two, which are the heights of its bands."""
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


class Tiles(NamedTuple):
    gate_up: Tile
    down: Tile
    sorts: bool = True
    """If not, each slot is a tile by itself. That saves two launches, where slots rarely meet."""


def _alike(gate_up: Tile, **of_down: int) -> Tiles:
    return Tiles(gate_up, gate_up._replace(**of_down))


# The fastest of a sweep on an H100, for Qwen3-30B-A3B and Mixtral-8x7B.
_UNSORTED = Tiles(
    Tile(8, 0, 64, 256, 2, 4, 1, 0, 128), Tile(8, 0, 128, 128, 4, 6, 1, 0, 128), False
)
_FEW = {
    4: _alike(Tile(8, 0, 128, 128, 4, 3, 1, 0, 128), stages=2),
    22: _alike(Tile(32, 16, 128, 128, 4, 3, 1, 0, 128)),
}
# By whether the GPU is a Hopper and the activations are FP8, then by the most tokens for an expert.
# The general tiles fit 99 KiB of shared memory.
_SORTED = {
    (True, False): _FEW
    | {
        72: _alike(Tile(80, 64, 128, 64, 4, 4, 1, 1, 168), span=2),
        inf: _alike(Tile(128, 64, 128, 64, 4, 4, 1, 2, 255), span=2),
    },
    (True, True): {
        40: _alike(Tile(48, 32, 128, 128, 4, 3, 1, 1, 128)),
        72: _alike(Tile(80, 64, 128, 128, 4, 3, 1, 1, 168), span=2),
        160: _alike(Tile(160, 128, 128, 128, 8, 3, 1, 1, 128), span=4),
        288: _alike(Tile(320, 256, 128, 128, 8, 4, 1, 2, 255), span=4),
        inf: _alike(Tile(256, 128, 128, 128, 8, 4, 1, 2, 255), span=4),
    },
    (False, False): _FEW | {inf: _alike(Tile(64, 32, 128, 64, 4, 3, 1, 0, 168), span=2)},
    (False, True): {inf: _alike(Tile(64, 16, 128, 128, 4, 3, 1, 0, 255), span=2)},
}
_LONG_K = 2048
"""From here on, down is best served as gate and up are."""


def choose(down: PackedWeight, tokens: int, top_k: int, all_experts: int, on_hopper: bool) -> Tiles:
    load = tokens * top_k / all_experts
    tiles = next(each for most, each in _SORTED[on_hopper, down.in_fp8].items() if load <= most)
    has_counters = tokens * -(-down.n // _UNSORTED.down.block_n) <= MAX_SPLIT_TILES
    if (tokens == 1 or load <= 0.5) and has_counters and not down.in_fp8:
        tiles = _UNSORTED
    elif down.k >= _LONG_K:
        tiles = _alike(tiles.gate_up)
    if down.bits == 8:  # As many bytes in a stage.
        gate_up, of_down = (each._replace(block_k=max(each.block_k // 2, 64)) for each in tiles[:2])
        tiles = Tiles(gate_up, of_down, tiles.sorts)
    return tiles
