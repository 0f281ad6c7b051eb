"""Time a Llama-3-8B layer's four GEMMs in a row, beside only reading their weights. Prints CSV."""

import functools
import itertools
import statistics

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda
from weights import LLAMA_3_8B, layer_shapes, random_linear

from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, wna16_candidates
from sglang_accel_plugins.quant.layers.warm_up import warm_up
from sglang_accel_plugins.tuning.timing import GraphTimer

LAYERS = 3
"""Enough that none is still in the L2 cache when its turn comes again."""


@triton.jit
def read_kernel(words, count, out, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    """It loads before it waits for the kernel before it. If EARLY, all such kernels overlap."""
    if EARLY:
        cuda.gdc_launch_dependents()
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.xor_sum(tl.load(words + offsets, offsets < count, 0), 0)
    cuda.gdc_wait()
    if not EARLY:
        cuda.gdc_launch_dependents()
    tl.store(out + tl.program_id(0), total)


def new_layers(shapes, scheme="gemlite-32-4-64", fp8_prefill=False):
    return [
        [random_linear(scheme, *shape, at == 2, fp8_prefill) for at, shape in enumerate(shapes)]
        for _ in range(LAYERS)
    ]


def gemms(layers, tokens):
    """In FP8, a norm or gate and up have quantized the input of all but o."""
    calls = []
    for at, linear in enumerate(layers[0]):
        x = torch.randn(tokens, linear.k, dtype=torch.bfloat16, device="cuda")
        is_quantized = linear.fp8_prefill and tokens > MAX_16_BIT_TOKENS and at != 1
        calls.append(launch.quantize_carried(x) if is_quantized else x)
    return [
        functools.partial(linear.apply, x, None)
        for layer in layers
        for linear, x in zip(layer, calls, strict=True)
    ]


def reads(layers, early):
    def read(words, out):
        read_kernel[len(out),](words, len(words), out, 8192, early, num_warps=8, launch_pdl=True)

    sizes = [
        (linear.weight.words.nbytes + linear.weight.affine.nbytes) // 4
        for linear in itertools.chain(*layers)
    ]
    buffers = [torch.randint(1 << 30, (size,), dtype=torch.int32, device="cuda") for size in sizes]
    return [
        functools.partial(read, each, each.new_empty(-(-len(each) // 8192))) for each in buffers
    ]


def microseconds(timer, ways, tokens):
    """For a layer, each way in turn. Few tokens get a longer graph, since its start takes time."""
    for call in itertools.chain(*(calls[:4] for calls in ways)):
        call()
    times = timer.in_turns([calls * (4 if tokens <= 128 else 1) for calls in ways], 8)
    return [4 * statistics.median(each) for each in times]


def print_rows(labels, columns):
    for label, *times in zip(labels, *columns, strict=True):
        print(label, *(f"{time:.1f}" for time in times), sep=",", flush=True)


if __name__ == "__main__":
    shapes, timer = layer_shapes(*LLAMA_3_8B), GraphTimer()
    kinds = {
        "4 bits": new_layers(shapes),
        "FP8 prefill": new_layers(shapes, fp8_prefill=True),
        "8 bits": new_layers(shapes, "gemlite-32-8-None"),
    }
    warm_up("gemlite", [linear for layers in kinds.values() for linear in layers[0]], False)
    print("tokens", *kinds, sep=",")
    ways = ([reads(layers, early) for early in (False, True)] for layers in kinds.values())
    print_rows(("read", "read without order"), [microseconds(timer, each, 1) for each in ways])
    for edge in wna16_candidates.EDGES[:-1]:  # A step would be just past one.
        sides = (edge, edge + 1)
        ways = ([gemms(layers, m) for m in sides] for layers in kinds.values())
        print_rows(sides, [microseconds(timer, each, edge) for each in ways])
