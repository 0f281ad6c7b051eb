"""A layer of experts in plain PyTorch.

A slot is one of a token's choices: token * top_k + choice. It is skipped if its id is not that of
one of this rank's experts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sglang_accel_plugins.expert_types import ExpertActivation
from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, in_order, reference_gemm


class Projection(NamedTuple):
    """One of the two GEMMs of all experts."""

    weight: PackedWeight
    bias: torch.Tensor | None = None
    """[experts, N without its padding], in fp32."""
    routing: torch.Tensor | None = None
    """[tokens, top_k], in fp32: what to multiply each slot's result by, after the bias."""
    scale: float = 1.0
    """A factor for all of `routing`."""
    activation: ExpertActivation | None = None
    """For gate and up, whose columns alternate. Without it, this is down."""

    @property
    def result_n(self) -> int:
        return self.weight.n // 2 if self.activation and self.activation.is_gated else self.weight.n


def activate(x: torch.Tensor, activation: ExpertActivation) -> torch.Tensor:
    gate, up = (x[:, 0::2], x[:, 1::2]) if activation.is_gated else (x, x.new_ones(()))
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.alpha is not None:
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
    if activation.function == "silu":
        return F.silu(gate) * up
    if activation.function == "relu2":
        return F.relu(gate).square() * up
    return F.gelu(gate, approximate="tanh" if activation.function == "gelu_tanh" else "none") * up


def _by_expert(ids: torch.Tensor, count: int) -> Iterator[tuple[int, torch.Tensor]]:
    for expert in set(ids.flatten().tolist()):
        if 0 <= expert < count:
            yield expert, (ids.flatten() == expert).nonzero()[:, 0]


def project(x: torch.Tensor, ids: torch.Tensor, projection: Projection) -> torch.Tensor:
    """[slots, N]. Gate and up take a row for each token, and down one for each slot."""
    weight, bias, routing, scale, activation = projection
    out = x.new_zeros((ids.numel(), projection.result_n))
    x = fp8_tokens.rounded(x) if weight.in_fp8 else x.float()
    for expert, slots in _by_expert(ids, len(weight.words)):
        own, rows = weight.of_expert(expert), x[slots // ids.shape[1] if activation else slots]
        result = reference_gemm(in_order(rows, own), own)
        if bias is not None:
            result[:, : bias.shape[1]] += bias[expert]
        if routing is not None:
            result *= routing.flatten()[slots, None] * scale
        out[slots] = (activate(result, activation) if activation else result).to(out.dtype)
    return out


def experts(
    x: torch.Tensor, ids: torch.Tensor, gate_up: Projection, down: Projection
) -> torch.Tensor:
    """What the kernels are held to."""
    by_slot = project(project(x, ids, gate_up), ids, down)
    return by_slot.view(*ids.shape, down.result_n).sum(1, dtype=torch.float32).to(x.dtype)
