"""Time a layer of each FP8 variant beside bf16, on Llama-3-8B's shapes. Prints Markdown."""

import functools

import torch
from torch.nn import functional

from sglang_accel_plugins import Checkpoint, LinearLayer
from sglang_accel_plugins.quant.formats.modelopt import ALGORITHMS, scheme_of
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from sglang_accel_plugins.quant.layers.warm_up import warm_up
from sglang_accel_plugins.tuning.timing import GraphTimer, copies_to_outgrow_cache

LAYERS = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,))]
TOKENS = (1, 32, 128, 1024)


def times(algorithm: str | None, inputs: int, shards: tuple[int, ...]) -> torch.Tensor:
    """Microseconds for each of TOKENS, from a bf16 input to a bf16 result."""
    layer = LinearLayer("", inputs, shards, torch.bfloat16, torch.device("cuda"))
    noise = functools.partial(torch.randn, dtype=layer.dtype, device=layer.device)
    count = copies_to_outgrow_cache(inputs * layer.outputs)
    weights = [noise(layer.outputs, inputs) for _ in range(max(count, 4))]
    if algorithm is None:
        gemms = [functools.partial(functional.linear, weight=weight) for weight in weights]
    else:
        scheme = scheme_of(Checkpoint("", algorithm, group_size=128))
        linears = [W8a8Linear(layer, scheme) for _ in weights]
        for linear, weight in zip(linears, weights, strict=True):
            linear.weight.codes.copy_((64 * weight).clamp(-448, 448))
        warm_up("modelopt-fp8", linears, with_gemlite=False)
        gemms = [functools.partial(linear.apply, bias=None) for linear in linears]
    timer, samples = GraphTimer(), (noise(rows, inputs) for rows in TOKENS)
    return torch.tensor(
        [timer.median([functools.partial(p, x) for p in gemms], 9) for x in samples]
    )


if __name__ == "__main__":
    print(
        "| Tokens |", " | ".join(f"{rows:,}" for rows in TOKENS), "|\n|---|" + "--:|" * len(TOKENS)
    )
    for algorithm in (None, *ALGORITHMS):
        total = sum(times(algorithm, *layer) for layer in LAYERS)
        print(f"| {algorithm or 'bf16'} |", " | ".join(f"{time:.0f}" for time in total), "|")
