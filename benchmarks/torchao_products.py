"""Time each torchao scheme on Llama-3-8B's layer shapes: torchao_products.py [SCHEME ...]

Prints Markdown. Ours is what the engine would run, from a bf16 input to a bf16 result.
"""

import functools
import json
import sys

import torch
from torch.nn import functional
from torchao import quantization as ao
from weights import LLAMA_3_8B, layer_shapes

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.kernels.timing import GraphTimer, copies_to_outgrow_cache
from sglang_accel_plugins.torchao.linear import new_linear
from sglang_accel_plugins.torchao.quantized import quantize
from sglang_accel_plugins.torchao.scheme import SCHEMES
from sglang_accel_plugins.torchao.warm_up import warm_up

ROWS = (1, 32, 128, 1024)
PLACE = {"dtype": torch.bfloat16, "device": torch.device("cuda")}
TIMER = GraphTimer()


def ours(scheme, weight, count):
    layer = LinearLayer("", weight.shape[1], (len(weight),), **PLACE)
    linears, quantized = [new_linear(layer, scheme) for _ in range(count)], quantize(weight, scheme)
    for linear in linears:
        linear.store(0, quantized)
    warm_up(linears)
    return [functools.partial(linear.apply, bias=None) for linear in linears]


def bf16(scheme, weight, count):
    return [functools.partial(functional.linear, weight=weight.clone()) for _ in range(count)]


def torchao(scheme, weight, count):
    granularity = ao.PerTensor() if scheme.per_tensor else ao.PerRow()
    config = {
        "int4": ao.Int4WeightOnlyConfig(scheme.group, int4_packing_format="tile_packed_to_4d"),
        "int8": ao.Int8WeightOnlyConfig(),
        "int8dq": ao.Int8DynamicActivationInt8WeightConfig(),
        "fp8": ao.Float8WeightOnlyConfig(),
        "fp8dq": ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity),
    }[scheme.values + "dq" * scheme.rounds_input]
    linears = [torch.nn.Linear(*weight.shape[::-1], bias=False, **PLACE) for _ in range(count)]
    ao.quantize_(torch.nn.ModuleList(linears), config)
    return linears


def humming(scheme, weight, count):
    """With the launch settings that it picks itself. Only those for ROWS are compiled."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layout = {"dtype": "uint4", "group_size": 64, "has_zero_point": True, "is_fp_zero_point": True}
    with PLACE["device"]:
        layers = [
            HummingLayer(*weight.shape, layout, torch_dtype=weight.dtype) for _ in range(count)
        ]
    for layer in layers:
        layer.load_from_unquantized(weight)
        layer.transform()
    settings = {n: json.dumps(get_heuristics_config(layer.humming_config, n)) for n in ROWS}
    return [lambda x, f=layer: f(x, tuning_config=settings[len(x)]) for layer in layers]


def microseconds(products, x, graph):
    calls = [functools.partial(product, x) for product in products]
    calls[0]()
    if graph:
        return TIMER.median(calls, 9)
    start, stop = torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    for call in calls:
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e3 / len(calls)


def print_row(label, make, scheme=None):
    cells = []
    for outputs, inputs in layer_shapes(*LLAMA_3_8B):
        weight = torch.randn(outputs, inputs, **PLACE) / inputs**0.5
        products = make(scheme, weight, max(4, copies_to_outgrow_cache(weight.numel() // 2)))
        # torchao's int8dq waits for the GPU in each call, so no graph can hold it.
        graph = (make, str(scheme)) != (torchao, "int8dq")
        times = [microseconds(products, torch.randn(n, inputs, **PLACE), graph) for n in ROWS]
        cells.append(" / ".join(f"{time:.{int(time < 100)}f}" for time in times))
    print(f"| {label} |", " | ".join(cells), "|", flush=True)


@torch.no_grad()
def main(names):
    shapes = [f"{outputs}x{inputs}" for outputs, inputs in layer_shapes(*LLAMA_3_8B)]
    print("| µs at", " / ".join(map(str, ROWS)), "rows |", " | ".join(shapes), "|")
    print("|---|" + "--:|" * len(shapes))
    print_row("bf16", bf16)
    for name in names:
        print_row(f"`{name}`", ours, SCHEMES[name])
        print_row("the same in torchao", torchao, SCHEMES[name])
        if name == "int4wo-64":
            print_row("the same in Humming", humming)


if __name__ == "__main__":
    main(sys.argv[1:] or SCHEMES)
