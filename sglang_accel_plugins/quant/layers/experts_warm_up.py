"""Compile every kernel that a model's experts can need, and check it against the reference."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from sglang_accel_plugins import AccelError, Routed
from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.moe import cluster, reference, tiles
from sglang_accel_plugins.kernels.pdl import MAX_PDL_TOKENS
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, experts
from sglang_accel_plugins.ops.checks import random_activations
from sglang_accel_plugins.quant.layers.experts import Wna16Experts

_MAX_TOKENS = 1 << 17
_CHECKED_TOKENS = 64
TOLERANCES = {False: 0.01, True: 0.03}
"""By whether it is FP8, in which a few of down's inputs round the other way."""


def warm_up(plugin: str, layers: Sequence[Wna16Experts]) -> None:
    kinds = {
        (replace(each.layer, name=""), each.scheme, *(t.shape for t in each.tensors)): each
        for each in layers
    }
    for layer in kinds.values():
        for tokens in token_counts(layer):
            if not error_of(layer, tokens) <= TOLERANCES[_in_fp8(layer, tokens)]:
                raise AccelError(
                    f"The kernels for the experts differ from their reference at {tokens} tokens "
                    f"on this GPU. Serve with --no-plugin {plugin}."
                )


def _in_fp8(layer: Wna16Experts, tokens: int) -> bool:
    return layer.fp8_prefill and tokens > MAX_16_BIT_TOKENS


def token_counts(layer: Wna16Experts) -> list[int]:
    """The least for each set of kernels."""
    downs = [replace(layer.down, activations=each) for each in ("16-bit", "fp8")]
    top_k, all_experts, firsts = layer.layer.top_k, layer.layer.all_experts, dict[object, int]()
    for tokens in (*range(1, 1024), *range(1024, _MAX_TOKENS, 256)):
        in_fp8 = _in_fp8(layer, tokens)
        chosen = tiles.choose(downs[in_fp8], tokens, top_k, all_experts, gpu.is_hopper())
        own_tiles = not chosen.sorts and tokens <= cluster.MAX_TOKENS and tokens
        firsts.setdefault((chosen, in_fp8, tokens <= MAX_PDL_TOKENS, own_tiles), tokens)
    return list(firsts.values())


def error_of(layer: Wna16Experts, tokens: int) -> float:
    """Relative, on random tokens that are routed at random among a few experts."""
    own = layer.layer
    random = functools.partial(random_activations, dtype=torch.float32, device=own.device)
    x = random_activations(tokens, layer.down.n, own.dtype, own.device)
    # Gate and up get a size of about one, which keeps all results within fp16's normal range.
    # Published models have dead experts and rows, so one expert's first rows would not tell it.
    plain = replace(layer.gate_up, activations="16-bit")
    samples = [dequantize(plain.of_expert(e), slice(64)) for e in range(min(own.experts, 8))]
    x /= torch.cat(samples, 1).float().norm(dim=0).mean().clamp(min=1e-3)
    ids = (random(tokens, own.top_k, seed=1).abs() * 3).int() % own.experts
    biases = [random(own.experts, n) for n in (2 * own.intermediate, own.hidden) if own.has_bias]
    routed = Routed(x, ids, random(tokens, own.top_k, seed=2).sigmoid(), *biases)
    both = layer.projections(routed, layer.fp8_prefill)
    ours = experts.call(x, ids, *both, own.all_experts, layer.counters)

    some = slice(None, None, -(-tokens // _CHECKED_TOKENS))
    few = Routed(x[some], ids[some], routed.weights[some], *biases)
    exact = reference.experts(few.x, few.ids, *layer.projections(few, _in_fp8(layer, tokens)))
    return float((ours[some] - exact).float().norm() / exact.float().norm().clamp(min=1e-30))
