"""torch operators, and the candidate kernels of each.

An operator picks its kernel inside, so that torch.compile sees one graph for all token counts.
"""

from collections.abc import Sequence

MAX_16_BIT_TOKENS = 128
"""FP8 prefill starts above this on every layer and GPU, so tuning never changes the numerics."""


def splits_to_fill(splits: Sequence[int], tiles: int, slots: int) -> list[int]:
    """Split-K serves to fill the GPU's slots for programs. Far beyond that, it only adds traffic.

    The largest that needs no second wave comes first.
    """
    within = [each for each in splits if each == 1 or each * tiles <= slots]
    return [
        *reversed(within),
        *(each for each in splits[len(within) :] if each * tiles <= 2 * slots),
    ]
