"""Time the flashinfer plugin's layers beside stock's and eager PyTorch. Prints Markdown."""

import copy
import functools

import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

from sglang_accel_plugins import EngineInfo, Settings
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.host.layers import norm_act
from sglang_accel_plugins.tuning.timing import GraphTimer, copies_to_outgrow_cache

HIDDEN, INTERMEDIATE = 4096, 14336
TOKENS = (1, 32, 256, 1024, 8192)
# The layer, the widths of its inputs, and the values that it reads and writes for each token.
LAYERS = {
    "RMSNorm": (RMSNorm(HIDDEN), [HIDDEN], 2 * HIDDEN),
    "add + RMSNorm": (RMSNorm(HIDDEN), [HIDDEN, HIDDEN], 4 * HIDDEN),
    "Gemma RMSNorm": (GemmaRMSNorm(HIDDEN), [HIDDEN], 2 * HIDDEN),
    "Gemma add + RMSNorm": (GemmaRMSNorm(HIDDEN), [HIDDEN, HIDDEN], 4 * HIDDEN),
    "SiLU and multiply": (SiluAndMul(), [2 * INTERMEDIATE], 3 * INTERMEDIATE),
    "GELU and multiply": (GeluAndMul("none"), [2 * INTERMEDIATE], 3 * INTERMEDIATE),
    "tanh GELU and multiply": (GeluAndMul("tanh"), [2 * INTERMEDIATE], 3 * INTERMEDIATE),
}
noise = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def with_plugin(layer: torch.nn.Module) -> torch.nn.Module:
    settings, engine = Settings(("flashinfer",)), EngineInfo("cuda", torch.bfloat16, None, False)
    active = ActivePlugins(manager.installed().select(settings), settings, engine)
    ours = copy.deepcopy(layer)
    norm_act.hand_over(torch.nn.Sequential(ours), active)
    active.warm_up()
    assert active.report()["flashinfer"]["layers"] == 1
    return ours


def microseconds(function, tokens: int, widths: list[int]) -> float:
    copies = max(4, copies_to_outgrow_cache(2 * tokens * sum(widths)))
    inputs = [[noise(tokens, width) for width in widths] for _ in range(copies)]
    calls = [functools.partial(function, *tensors) for tensors in inputs]
    return GraphTimer().median(calls * (48 // copies), 9)


@torch.no_grad()
def main() -> None:
    gpu = torch.cuda.get_device_properties()
    bytes_per_us = 2 * (gpu.memory_clock_rate / 1000) * (gpu.memory_bus_width / 8)
    print(f"The {gpu.name}'s memory has a peak of {bytes_per_us / 1e6:.2f} TB/s.\n")
    print("| Layer | Tokens | Eager | Stock | Plugin | Eager / plugin | Bandwidth |")
    print("|---|" + "--:|" * 6)
    for name, (layer, widths, values) in LAYERS.items():
        layer = layer.to("cuda", torch.bfloat16)
        functions = (layer.forward_native, layer, with_plugin(layer))
        for tokens in TOKENS:
            eager, stock, ours = (microseconds(function, tokens, widths) for function in functions)
            share = 2 * tokens * values / ours / bytes_per_us
            times = f"{eager:.1f} | {stock:.1f} | {ours:.1f} | {eager / ours:.1f}x | {share:.0%}"
            print(f"| {name if tokens == TOKENS[0] else ''} | {tokens:,} | {times} |", flush=True)


if __name__ == "__main__":
    main()
