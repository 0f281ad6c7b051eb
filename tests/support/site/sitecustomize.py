"""For the processes that tests start. A third of SGLang's import time is garbage collection."""

import gc

gc.set_threshold(200_000, 50, 100)
