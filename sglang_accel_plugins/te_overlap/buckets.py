"""The token counts that start-up prepares for. Each stands for all counts down to the next."""

import bisect
from collections.abc import Sequence

from sglang_accel_plugins.kernels.layout import round_up

# TE can register 31 buffers, and does not say when they are used up. A size takes up to three.
MOST_SIZES = 10
# FP8 products need a multiple of this in each rank's part.
_ROWS = 16


def sizes(fewest: int, most: int, ranks: int) -> list[int]:
    """Powers of two and the halves between them, so that padding adds less than a half."""
    steps = (step << shift for shift in range(most.bit_length()) for step in (2, 3))
    wanted = (most, *(step for step in steps if fewest <= step < most))
    return sorted({round_up(size, _ROWS * ranks) for size in wanted})[-MOST_SIZES:]


def find(sizes: Sequence[int], tokens: int) -> int | None:
    """The smallest size that holds so many tokens."""
    index = bisect.bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


def spans(sizes: Sequence[int], fewest: int) -> list[tuple[int, int]]:
    """The fewest and the most tokens that each size stands for."""
    return list(zip([fewest, *(size + 1 for size in sizes)], sizes, strict=False))
