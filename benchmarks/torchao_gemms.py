"""Time each torchao scheme on Llama-3-8B's layer shapes: torchao_gemms.py [SCHEME ...]

Prints Markdown. Ours is what the engine would run, from a bf16 input to a bf16 result. Each is
timed in turns with bf16, since the GPU's clock falls as it warms.
"""

import functools
import sys

import others
import torch
from torchao import quantization as ao
from weights import LLAMA_3_8B, layer_shapes

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.quant.algorithms.on_load import quantize
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.layers.select import new_linear
from sglang_accel_plugins.quant.layers.warm_up import warm_up
from sglang_accel_plugins.tuning.timing import GraphTimer, copies_to_outgrow_cache

TOKENS = (1, 32, 128, 1024)
PLACE = {"dtype": torch.bfloat16, "device": torch.device("cuda")}
TIMER = GraphTimer()


def ours(scheme, weight, count):
    layer = LinearLayer("", weight.shape[1], (len(weight),), **PLACE)
    linears, quantized = (
        [new_linear(layer, scheme, calibrates=scheme.smooths) for _ in range(count)],
        quantize(weight, scheme),
    )
    for linear in linears:
        linear.store(0, quantized)
    warm_up("torchao", linears, with_gemlite=False)
    return [functools.partial(linear.apply, bias=None) for linear in linears]


def bf16(scheme, weight, count):
    return others.cublas(weight, count)


def torchao(scheme, weight, count):
    if scheme.bits == 4:
        return others.tinygemm(weight, count, scheme.group)
    granularity = ao.PerTensor() if scheme.per_tensor else ao.PerRow()
    config = {
        "int8wo": ao.Int8WeightOnlyConfig(),
        "int8dq": ao.Int8DynamicActivationInt8WeightConfig(),
        "fp8wo": ao.Float8WeightOnlyConfig(),
        "fp8dq": ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity),
    }[scheme.name.partition("-")[0]]
    return others.torchao(weight, count, config)


def microseconds(gemms, x, graph):
    calls = [functools.partial(gemm, x) for gemm in gemms]
    calls[0]()
    if graph:
        return TIMER.median(calls, 3)
    start, stop = torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    for call in calls:
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e3 / len(calls)


def measure(scheme, makers, outputs, inputs):
    """Microseconds for each maker and each of TOKENS: the median of five turns."""
    weight = torch.randn(outputs, inputs, **PLACE) / inputs**0.5
    count = max(4, copies_to_outgrow_cache(weight.numel() // 2))
    # torchao's int8dq waits for the GPU in each call, so no graph can hold it.
    ways = [(m(scheme, weight, count), (m, scheme.name) != (torchao, "int8dq")) for m in makers]
    times = []
    for x in (torch.randn(rows, inputs, **PLACE) for rows in TOKENS):
        turns = [[microseconds(gemms, x, graph) for gemms, graph in ways] for _ in range(5)]
        times.append(torch.tensor(turns).median(0).values)
    return torch.stack(times, dim=1)


def print_row(label, by_shape):
    cells = [" / ".join(f"{v:.2f}" if v < 10 else f"{v:.0f}" for v in row) for row in by_shape]
    print(f"| {label} |", " | ".join(cells), "|", flush=True)


@torch.no_grad()
def main(names):
    shapes, plain = layer_shapes(*LLAMA_3_8B), []
    sizes = " | ".join(f"{outputs}x{inputs}" for outputs, inputs in shapes)
    print("| Time over bf16's, at", " / ".join(map(str, TOKENS)), "tokens |", sizes, "|")
    print("|---|" + "--:|" * len(shapes))
    for name in names:
        makers = {"bf16": bf16, f"`{name}`": ours, "in torchao": torchao}
        times = torch.stack([measure(SCHEMES[name], makers.values(), *s) for s in shapes], dim=1)
        plain.append(times[0])
        for label, own in list(zip(makers, times, strict=True))[1:]:
            print_row(label, own / times[0])
    print_row("bf16, in µs", torch.stack(plain).median(0).values)


if __name__ == "__main__":
    main(sys.argv[1:] or SCHEMES)
