"""The token counts that start-up prepares for. Each stands for all counts down to the next."""

import bisect
from collections.abc import Sequence

from sglang_accel_plugins.kernels.layout import round_up

# TE can register 31 buffers, and does not say when they are used up. A size takes up to three.
MAX_SIZES = 10
# FP8 products need a multiple of this in each rank's part.
_TOKEN_MULTIPLE = 16


def sizes(min_tokens: int, max_tokens: int, ranks: int) -> list[int]:
    """Powers of two and the halves between them, so that padding adds less than a half."""
    steps = (step << shift for shift in range(max_tokens.bit_length()) for step in (2, 3))
    wanted = (max_tokens, *(step for step in steps if min_tokens <= step < max_tokens))
    return sorted({round_up(size, _TOKEN_MULTIPLE * ranks) for size in wanted})[-MAX_SIZES:]


def find(sizes: Sequence[int], tokens: int) -> int | None:
    """The smallest size that holds so many tokens."""
    index = bisect.bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


def spans(sizes: Sequence[int], min_tokens: int) -> list[tuple[int, int]]:
    """The fewest and the most tokens that each size stands for."""
    return list(zip([min_tokens, *(size + 1 for size in sizes)], sizes, strict=False))
