"""Where the GPU's time goes in prefill and decode, for `in_turns.py --profile`.

With PDL a kernel may start before the previous one ends. The overlap counts for the earlier one.
"""

import gzip
import json
import tempfile
from collections import Counter
from pathlib import Path

STEPS = 8


def kernels(running, milliseconds):
    """The name and the milliseconds of each kernel of a prefill and STEPS decode steps."""
    with tempfile.TemporaryDirectory() as folder:
        running.start_profile(output_dir=folder, activities=["GPU"], with_stack=False)
        milliseconds(1 + STEPS)
        running.stop_profile()
        [file] = Path(folder).glob("*.json.gz")
        events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    last = 0
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"]):
        start, last = max(event["ts"], last), max(event["ts"] + event["dur"], last)
        yield event["name"], (last - start) / 1000


def passes(timed):
    """Split the kernels into forward passes. Each ends with the argmax that samples its token."""
    own = Counter()
    for name, time in timed:
        own[name.removeprefix("void ")[:70]] += time
        if "argmax" in name.lower() and len(own) > 4:
            yield own
            own = Counter()


def show(title, times):
    print(f"{title}: {times.total():.2f} ms in kernels")
    for name, time in times.most_common(12):
        print(f"{time:9.3f}  {name}", flush=True)


def profile(running, size, milliseconds):
    """`milliseconds` runs a batch of this size."""
    found = list(passes(kernels(running, milliseconds)))
    show(f"Batch {size}, the first of {len(found)} passes, which is a prefill", found[0])
    show(f"Batch {size}, a decode step", found[-3])
