"""Runs first in each Python process that the tests start."""

import gc
import os

gc.set_threshold(200_000, 50, 100)  # A third of SGLang's import time is garbage collection.

if address := os.environ.get("WARM_START"):
    import warm_start

    warm_start.hand_over(address)
