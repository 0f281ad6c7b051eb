"""Time one product on Llama-3-8B's layer shapes, as a Markdown table: python benchmarks/products.py

Ours is what the engine would run. The others are bf16 cuBLAS, torchao's int4 (tinygemm), and the
best of the gemlite kernels that tuning may choose.
"""

import functools
import statistics

import torch
from torchao.quantization import Int4WeightOnlyConfig, quantize_
from weights import LLAMA_3_8B, layer_shapes, random_weight

from sglang_accel_plugins.gemlite.plans import CHOICES
from sglang_accel_plugins.gemlite.warm_up import warm_up
from sglang_accel_plugins.kernels.fused import new_arrivals
from sglang_accel_plugins.kernels.timing import GraphTimer, copies_to_outgrow_cache
from sglang_accel_plugins.products.packed import PLANS, Shape
from sglang_accel_plugins.versions import installed_versions

TINYGEMM = Int4WeightOnlyConfig(
    group_size=64, int4_packing_format="tile_packed_to_4d", set_inductor_config=False
)
TIMER = GraphTimer()
SPREADS = []


def microseconds(function, operands) -> float:
    function(operands[0])
    samples = TIMER.samples([functools.partial(function, operand) for operand in operands], 9)
    SPREADS.append((max(samples) - min(samples)) / statistics.median(samples))
    return statistics.median(samples)


def linears(outputs: int, inputs: int, count: int) -> torch.nn.Module:
    place = {"device": "cuda", "dtype": torch.bfloat16, "bias": False}
    return torch.nn.ModuleList(torch.nn.Linear(inputs, outputs, **place) for _ in range(count))


def print_row(rows: int, packed: list, plain: torch.nn.Module, int4: torch.nn.Module) -> None:
    first, arrivals = packed[0], new_arrivals(torch.device("cuda"))
    x = torch.randn(rows, first.depth, device="cuda", dtype=torch.bfloat16)
    product = torch.ops.sglang_accel.packed_product
    ours = microseconds(lambda w: product(x, w.words, w.affine, 4, w.kind, None, arrivals), packed)
    cublas, tinygemm = (microseconds(lambda layer: layer(x), layers) for layers in (plain, int4))
    gemlite = [
        microseconds(functools.partial(kernel, x, bias=None, arrivals=arrivals), packed)
        for kernel in CHOICES[rows]
        if kernel.name.startswith("gemlite") and kernel.fits(first, rows)
    ]
    chosen = PLANS[Shape.of(first)][rows].name
    times = [f"{time:.1f}" for time in (ours, cublas, tinygemm)]
    cells = [f"{first.width}x{first.depth}", rows, chosen, *times]
    cells.append(f"{min(gemlite):.1f}" if gemlite else "-")
    print("|", " | ".join(map(str, cells)), "|")


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name(), installed_versions("torch", "triton", "gemlite", "torchao"))
    print("| Layer | Rows | Our kernel | Ours | bf16 | tinygemm | gemlite |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for outputs, inputs in layer_shapes(*LLAMA_3_8B):
        count = 2 * copies_to_outgrow_cache(outputs * inputs // 2)
        packed = [random_weight("gemlite-32-4-64", outputs, inputs) for _ in range(count)]
        plain, int4 = (linears(outputs, inputs, count) for _ in range(2))
        quantize_(int4, TINYGEMM)
        warm_up(packed[:1])
        for rows in (1, 32, 128, 256, 1024):
            print_row(rows, packed, plain, int4)
    print(
        f"Range over median: usually {statistics.median(SPREADS):.1%}, at most {max(SPREADS):.1%}"
    )


if __name__ == "__main__":
    main()
