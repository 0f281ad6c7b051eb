"""How long the heuristic takes, and how near its plans are to tuned ones. Prints CSV.

The three models had no part in making it. Point TRITON_CACHE_DIR and CUDA_CACHE_PATH at empty
folders, so that the first figure is that of a first start.
"""

import os
import statistics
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
    "Phi-3-mini": (3072, 8192, 24, 24),  # Its 32 heads of 96 are as wide.
    "Qwen3-14B": (5120, 17408, 40, 8),
    "Gemma-2-27B on two ranks": (4608, 36864, 32, 16, 2),
}


def prepare(layers, tunes=False):
    """The seconds that it takes, and the plans."""
    with tempfile.TemporaryDirectory() as os.environ[environment.CACHE_DIR]:
        os.environ[environment.TUNE] = str(int(tunes))
        torch.cuda.synchronize()
        start = time.perf_counter()
        warm_up("gemlite", layers[0], with_gemlite=False)
        return time.perf_counter() - start, dict(wna16.PLANS)


def compare(name, shapes, timer):
    layers = {True: new_layers(shapes, fp8_prefill=True), False: new_layers(shapes)}
    plans = [prepare(layers[True], tunes)[1] for tunes in (False, True)]
    for m in wna16_candidates.EDGES:
        for in_fp8 in {False, m > MAX_16_BIT_TOKENS}:
            times, calls = ([], []), gemms(layers[in_fp8], m)
            for turn in (0, 1, 1, 0):  # The clock drifts.
                wna16.PLANS.update(plans[turn])
                times[turn].append(microseconds(timer, calls, m))
            medians = (f"{statistics.median(each):.1f}" for each in times)
            print(name, m, "FP8" if in_fp8 else "16-bit", *medians, sep=",", flush=True)


if __name__ == "__main__":
    seconds, _ = prepare(new_layers(layer_shapes(*QWEN_3_8B), fp8_prefill=True))
    print(f"# Qwen3-8B with FP8 prefill: prepared in {seconds:.1f} s", flush=True)
    print("model,tokens,activations,heuristic_us,tuned_us")
    for name, sizes in MODELS.items():
        compare(name, layer_shapes(*sizes), GraphTimer())
