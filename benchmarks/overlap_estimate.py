"""Estimate te-overlap's gain from one GPU's GEMM times and NVLink's speed. Prints Markdown."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from sglang_accel_plugins import ParallelLinear
from sglang_accel_plugins.te_overlap.collectives import GatheredOutput, multiply_chunk
from sglang_accel_plugins.tuning.timing import GraphTimer

# Assumed, not measured: 80% of Hopper's 450 GB/s each way, and a fixed cost for each transfer.
BYTES_PER_US, LATENCY_US = 360e3, 10
# Hidden width, the widths of q, k and v together, and the MLP's.
MODELS = {"Llama-3-8B": (4096, 6144, 14336), "Llama-3-70B": (8192, 10240, 28672)}
TOKENS = (1024, 4096, 8192)
noise = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def microseconds(call: Callable[[torch.Tensor], object], weights: list[torch.Tensor]) -> float:
    return GraphTimer().median([functools.partial(call, weight) for weight in weights], 7)


def transfer(size_bytes: float) -> float:
    return LATENCY_US + size_bytes / BYTES_PER_US


def one_gemm(gathers: bool, shape: tuple[int, int], tokens: int, ranks: int) -> torch.Tensor:
    """µs for: the GEMM alone, with half an all-reduce, in two chunks, in four, and in a ring."""
    weights, m = [noise(shape) for _ in range(8)], tokens // ranks
    x = noise(ranks, m, shape[1])
    part_bytes = 2 * m * shape[gathers]

    def in_chunks(chunks: int, weight: torch.Tensor) -> None:
        layer, step = ParallelLinear("", gathers, shape[1], None, weight=weight), m // chunks
        result = GatheredOutput(layer, ranks, m)
        for index, first in enumerate(range(0, m, step)):
            cut = slice(first, first + step)
            if gathers:
                result.add(cut, x.view(chunks, ranks, step, -1)[index])
            else:
                multiply_chunk(layer, x[:, cut])

    whole = microseconds(functools.partial(functional.linear, x), weights)
    times = [whole, whole + LATENCY_US / 2 + (ranks - 1) * part_bytes / BYTES_PER_US]
    for chunks in (2, 4):
        gemm = microseconds(functools.partial(in_chunks, chunks), weights) / chunks
        comm = transfer((ranks - 1) * part_bytes / chunks)
        times.append(gemm + comm + (chunks - 1) * max(gemm, comm))
    # In a ring, a rank's own tokens need not be sent.
    gemm = microseconds(lambda w: [functional.linear(part, w) for part in x], weights) / ranks
    return torch.tensor([*times, gemm + (ranks - 1) * max(gemm, transfer(part_bytes))])


def main() -> None:
    print(torch.cuda.get_device_name(), "\n")
    print("| Model | TP | Tokens | GEMMs, µs | With all-reduce, µs | Chunks | Ring |")
    print("|---|" + "--:|" * 6)
    for name, (hidden, qkv, mlp) in MODELS.items():
        for ranks in (2, 4, 8):
            shapes = [(qkv // ranks, hidden), (hidden, hidden // ranks)]
            shapes += [(2 * mlp // ranks, hidden), (hidden, mlp // ranks)]
            for tokens in TOKENS:
                parts = (one_gemm(i % 2 == 0, s, tokens, ranks) for i, s in enumerate(shapes))
                gemms, stock, two, four, ring = sum(parts).tolist()
                gains = f"{stock / min(two, four):.2f}x | {stock / ring:.2f}x"
                print(f"| {name} | {ranks} | {tokens:,} | {gemms:,.0f} | {stock:,.0f} | {gains} |")


if __name__ == "__main__":
    main()
