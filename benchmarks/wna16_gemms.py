"""Time 4-bit GEMMs from 1 to 8,192 tokens: python benchmarks/wna16_gemms.py FILE.json

Ours is what the engine would run. Gate and up include their activation, in every library.
Each layer has a process. They compile side by side, which takes minutes, and then time one after
the other. FILE is written after each layer, and plot_gemms.py draws it.
"""

import functools
import itertools
import json
import multiprocessing
import statistics
import sys
from pathlib import Path

import others
import torch
from tqdm import tqdm
from weights import LLAMA_3_8B, LLAMA_3_70B, QWEN_2_5_7B, layer_shapes, random_linear

from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, wna16_candidates
from sglang_accel_plugins.quant.layers.warm_up import warm_up
from sglang_accel_plugins.tuning.timing import GraphTimer, copies_to_outgrow_cache
from sglang_accel_plugins.utils.versions import installed_versions

MODELS = {
    "Llama-3-8B": layer_shapes(*LLAMA_3_8B),
    "Qwen2.5-7B": layer_shapes(*QWEN_2_5_7B),
    "Llama-3-70B, TP 4": layer_shapes(*LLAMA_3_70B, 4),
}
LAYERS = ("qkv", "o", "gate and up", "down")
# A cliff would be just past an edge of a plan's range, or of a tile.
EDGES = wna16_candidates.EDGES[:-1]
TOKENS = sorted({*EDGES, *(edge + 1 for edge in EDGES), 4, 3001, 4096, 6001, 8192})
WORK = [(m, *pair) for m, shapes in MODELS.items() for pair in zip(LAYERS, shapes, strict=True)]
SLOW_US = 2000


def ours(weight, count, layer, fp8_prefill=False):
    given = ("gemlite-32-4-64", *weight.shape, layer == "gate and up", fp8_prefill, weight.dtype)
    linears = [random_linear(*given) for _ in range(count)]
    warm_up("gemlite", linears, with_gemlite=True)
    return [functools.partial(linear.apply, bias=None) for linear in linears]


def theirs(make):
    def with_activation(weight, count, layer):
        gemms = make(weight, count)
        if layer != "gate and up":
            return gemms
        return [lambda x, f=gemm: launch.silu_mul(f(x)) for gemm in gemms]

    return with_activation


WAYS = {
    "ours": ours,
    "ours, FP8 prefill": functools.partial(ours, fp8_prefill=True),
    "fp16": theirs(others.cublas),
    "Humming": theirs(others.humming),
    "gemlite": theirs(others.gemlite),
    "tinygemm": theirs(others.tinygemm),
}
# The last two are far behind, and take the longest to time.
TURNS = [*WAYS, *list(WAYS)[:-2] * 2]


def dtype_of(way):
    return torch.bfloat16 if way == "tinygemm" else torch.float16


def input_of(way, layer, rows, inputs):
    x = torch.randn(rows, inputs, dtype=dtype_of(way), device="cuda")
    # The time for quantizing down's input is in that of gate and up.
    quantized = "FP8" in way and layer == "down" and rows > MAX_16_BIT_TOKENS
    return launch.quantize_carried(x) if quantized else x


def prepare(layer, outputs, inputs):
    """The GEMMs of each way, with all their kernels compiled."""
    weight = torch.randn(outputs, inputs, device="cuda") / inputs**0.5
    count = max(4, copies_to_outgrow_cache(weight.numel() // 2))
    gemms = {way: make(weight.to(dtype_of(way)), count, layer) for way, make in WAYS.items()}
    for way, rows in itertools.product(("Humming", "gemlite"), TOKENS):
        gemms[way][0](input_of(way, layer, rows, inputs))
    return gemms


def measure(layer, gemms, inputs):
    """Microseconds for each way, at each of TOKENS. They take turns, since the clock drifts."""
    times, timer = {way: [] for way in WAYS}, GraphTimer()
    for rows in TOKENS:
        samples = {way: [] for way in WAYS}
        for way in TURNS:
            slow = times[way] and times[way][-1] > SLOW_US
            x = input_of(way, layer, rows, inputs)
            calls = [functools.partial(f, x) for f in gemms[way][: 1 if slow else None]]
            calls[0]()
            samples[way].append(timer.median(calls, 1 if rows > 512 else 3))
        for way, own in samples.items():
            times[way].append(round(statistics.median(own), 1))
    return times


@torch.no_grad()
def in_its_turn(all_ready, gpu, work):
    model, layer, shape = work
    try:
        gemms = prepare(layer, *shape)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        all_ready.wait()
    with gpu:
        times = measure(layer, gemms, shape[1])
        del gemms
        torch.cuda.empty_cache()
    return {"model": model, "layer": layer, "shape": shape, "us": times}


def main(file):
    gpu = torch.cuda.get_device_properties(0)
    result = {
        "gpu": gpu.name,
        "libraries": installed_versions("torch", "triton", "gemlite", "torchao", "humming-kernels"),
        "bytes_per_us": 2 * (gpu.memory_clock_rate / 1000) * (gpu.memory_bus_width / 8),
        # In 16 bits at the top clock. Each of Hopper's SMs does 4,096 in a cycle.
        "operations_per_us": 4096 * gpu.multi_processor_count * gpu.clock_rate / 1000,
        "rows": TOKENS,
        "layers": [],
    }
    context = multiprocessing.get_context("spawn")
    with context.Manager() as shared, context.Pool(len(WORK)) as pool:
        task = functools.partial(in_its_turn, shared.Barrier(len(WORK)), shared.Lock())
        for done in tqdm(pool.imap_unordered(task, WORK), total=len(WORK)):
            result["layers"].append(done)
            result["layers"].sort(key=lambda d: WORK.index((d["model"], d["layer"], d["shape"])))
            Path(file).write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
