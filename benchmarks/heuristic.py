"""How long the heuristic takes, and how near its plans are to tuned ones. Prints CSV.

The three models had no part in making it. Point TRITON_CACHE_DIR and CUDA_CACHE_PATH at empty
folders, so that the first figure is that of a first start.
"""

import functools
import os
import tempfile
import time

import torch
from layer_gemms import gemms, microseconds, new_layers
from weights import layer_shapes

from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, wna16, wna16_candidates
from sglang_accel_plugins.quant.layers.warm_up import warm_up
from sglang_accel_plugins.tuning.timing import GraphTimer
from sglang_accel_plugins.utils import environment

QWEN_3_8B = (4096, 12288, 32, 8)
MODELS = {
    "Qwen2.5-3B": (2048, 11008, 16, 2),
    "Gemma-3-12B": (3840, 15360, 32, 16),  # Half as many heads of 256 are as wide.
    "Yi-34B on two ranks": (7168, 20480, 56, 8, 2),
}


def prepare(layers, tunes=False):
    """The seconds that it takes, and the plans."""
    with tempfile.TemporaryDirectory() as os.environ[environment.CACHE_DIR]:
        os.environ[environment.TUNE] = str(int(tunes))
        torch.cuda.synchronize()
        start = time.perf_counter()
        warm_up("gemlite", layers[0], with_gemlite=False)
        return time.perf_counter() - start, dict(wna16.PLANS)


def under(plans, call):
    wna16.PLANS.update(plans)
    call()


def compare(name, shapes, timer):
    layers = {True: new_layers(shapes, fp8_prefill=True), False: new_layers(shapes)}
    plans = [prepare(layers[True], tunes)[1] for tunes in (False, True)]
    for m in wna16_candidates.EDGES:
        for in_fp8 in {False, m > MAX_16_BIT_TOKENS}:
            calls = gemms(layers[in_fp8], m)
            ways = [[functools.partial(under, each, call) for call in calls] for each in plans]
            times = (f"{time:.1f}" for time in microseconds(timer, ways, m))
            print(name, m, "FP8" if in_fp8 else "16-bit", *times, sep=",", flush=True)


if __name__ == "__main__":
    seconds, _ = prepare(new_layers(layer_shapes(*QWEN_3_8B), fp8_prefill=True))
    print(f"# Qwen3-8B with FP8 prefill: prepared in {seconds:.1f} s", flush=True)
    print("model,tokens,activations,heuristic_us,tuned_us")
    for name, sizes in MODELS.items():
        compare(name, layer_shapes(*sizes), GraphTimer())
