"""Token-count buckets. A prefill belongs to the smallest bucket size that holds it."""

import bisect
from collections.abc import Sequence

from sglang_accel_plugins.kernels.layout import round_up

# TE can register 31 buffers and does not report running out. Each size needs up to three.
MAX_SIZES = 10
# FP8 GEMMs need each rank's token count to be a multiple of this.
_TOKEN_MULTIPLE = 16


def sizes(min_tokens: int, max_tokens: int, ranks: int) -> list[int]:
    """Powers of two and their midpoints, so that padding adds less than 50%."""
    steps = (step << shift for shift in range(max_tokens.bit_length()) for step in (2, 3))
    wanted = (max_tokens, *(step for step in steps if min_tokens <= step < max_tokens))
    return sorted({round_up(size, _TOKEN_MULTIPLE * ranks) for size in wanted})[-MAX_SIZES:]


def find(sizes: Sequence[int], tokens: int) -> int | None:
    index = bisect.bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


def spans(sizes: Sequence[int], min_tokens: int) -> list[tuple[int, int]]:
    """The first and last token count of each bucket."""
    return list(zip([min_tokens, *(size + 1 for size in sizes)], sizes, strict=False))
