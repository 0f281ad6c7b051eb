"""torch operators, and the candidate kernels of each.

An operator picks its kernel inside, so that torch.compile sees one graph for all token counts.
"""

MAX_16_BIT_TOKENS = 128
"""FP8 prefill starts above this on every layer and GPU, so tuning never changes the numerics."""
