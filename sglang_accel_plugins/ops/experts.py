"""A layer of experts on packed weights."""

from typing import Any

import torch

from sglang_accel_plugins.expert_types import ExpertActivation
from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.layout import dense, round_up
from sglang_accel_plugins.kernels.moe import cluster, grouped, tiles
from sglang_accel_plugins.kernels.moe.fp8_operands import BLOCK_K
from sglang_accel_plugins.kernels.moe.reference import Projection
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.ops.registry import register

_MAX_ELEMENTS = (1 << 31) - 1
"""The kernels' offsets have 32 bits, and rows in FP8 are padded."""


def run(
    x: torch.Tensor,
    ids: torch.Tensor,
    gate_up: Projection,
    down: Projection,
    chosen: tiles.Tiles,
    counters: torch.Tensor,
) -> torch.Tensor:
    experts, height = len(down.weight.words), chosen.down.block_m
    groups = grouped.sort(ids, experts, height) if chosen.sorts else grouped.unsorted(ids)
    by_slot = grouped.project(x, groups, gate_up, chosen.gate_up, counters)
    return grouped.project(by_slot, groups, down, chosen.down, counters)


def intermediate(
    x: torch.Tensor, ids: torch.Tensor, gate_up: Projection, counters: torch.Tensor
) -> torch.Tensor:
    """Down's input, for calibration."""
    experts = len(gate_up.weight.words)
    tile = tiles.choose(gate_up.weight, MAX_16_BIT_TOKENS, 1, 1, gpu.is_hopper()).gate_up
    groups = grouped.sort(dense(ids.int()), experts, tile.block_m)
    return grouped.project(dense(x), groups, gate_up, tile, counters)


def call(
    x: torch.Tensor,
    ids: torch.Tensor,
    gate_up: Projection,
    down: Projection,
    all_experts: int,
    counters: torch.Tensor,
) -> torch.Tensor:
    """The operator. Weights that are `in_fp8` use it only for many tokens."""
    assert gate_up.activation is not None
    tensors = [
        tensor
        for weight, bias, routing, *_ in (gate_up, down)
        for tensor in (weight.words, weight.affine, weight.fp8_scales, weight.order, bias, routing)
    ]
    kind = (down.weight.bits, down.weight.kind, down.weight.in_fp8, all_experts, down.scale)
    out: torch.Tensor = torch.ops.sglang_accel.experts(
        x, ids, tensors, counters, *kind, *gate_up.activation
    )
    return out


def _experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    tensors: list[Any],
    counters: torch.Tensor,
    bits: int,
    kind: str,
    fp8_prefill: bool,
    all_experts: int,
    scale: float,
    *activation: Any,
) -> torch.Tensor:
    activations = "fp8" if fp8_prefill and len(x) > MAX_16_BIT_TOKENS else "16-bit"

    def projection(words: Any, affine: Any, *rest: Any) -> Projection:
        fp8_scales, order, bias, routing = rest
        weight = PackedWeight(words, affine, bits, kind, False, activations, fp8_scales, order)
        return Projection(weight, bias, None if routing is None else dense(routing))

    gate_up = projection(*tensors[:6])._replace(activation=ExpertActivation(*activation))
    down = projection(*tensors[6:])._replace(scale=scale)
    if (x.shape[1], x.dtype) != (down.weight.n, down.weight.affine.dtype):
        raise ValueError(
            f"Experts with {down.weight.n} inputs of {down.weight.affine.dtype} got "
            f"{x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return torch.empty_like(x)
    if ids.numel() * round_up(max(gate_up.weight.k, down.weight.k), BLOCK_K.value) > _MAX_ELEMENTS:
        halves = (slice(len(x) // 2), slice(len(x) // 2, None))
        rest: Any = (counters, bits, kind, fp8_prefill, all_experts, scale, *activation)
        return torch.cat([_experts(x[own], ids[own], _rows(tensors, own), *rest) for own in halves])
    x, ids, hardware = dense(x), dense(ids.int()), gpu.hardware()
    chosen = tiles.choose(down.weight, len(x), ids.shape[1], all_experts, hardware.is_hopper)
    # With expert parallelism, most of the cluster GEMM's SMs would multiply skipped slots.
    suits_clusters = (
        hardware.is_hopper and not chosen.sorts and len(down.weight.words) >= all_experts
    )
    if suits_clusters and (both := cluster.choose(gate_up, down, ids, hardware.sms)):
        return both[1](both[0](x, ids, gate_up), ids, down)
    return run(x, ids, gate_up, down, chosen, counters)


def _rows(tensors: list[Any], tokens: slice) -> list[Any]:
    """Of the routing weights, which are the last tensor of each projection."""
    return [t[tokens] if t is not None and at % 6 == 5 else t for at, t in enumerate(tensors)]


register(
    "experts",
    "(Tensor x, Tensor ids, Tensor?[] tensors, Tensor counters, int bits, str kind, "
    "bool fp8_prefill, int all_experts, float scale, str function, bool is_gated, float? alpha, "
    "float? limit) -> Tensor",
    _experts,
    lambda x, *_: x.new_empty(x.shape),
)
