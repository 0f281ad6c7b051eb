"""A layer of MoE experts as plugins are offered it, and what they may answer with.

The host routes the tokens and reduces over ranks. A plugin supplies the arithmetic.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from sglang_accel_plugins.layer_types import EncodedWeight, StoredMatrix, WeightsImplementation
from sglang_accel_plugins.utils.dummy import randomize

if TYPE_CHECKING:
    import torch


class ExpertActivation(NamedTuple):
    """`function` of gate, times up."""

    function: Literal["silu", "gelu", "gelu_tanh", "relu2"] = "silu"
    is_gated: bool = True
    """If not, an expert has no gate, and this is `function` of up."""
    alpha: float | None = None
    """If given, it is gate * sigmoid(alpha * gate) * (up + 1), as in gpt-oss."""
    limit: float | None = None
    """If given, gate is first capped at this, and up clamped to ± this."""


@dataclass(frozen=True)
class ExpertsLayer:
    """This rank's part of a layer of experts, before it has weights."""

    name: str
    experts: int
    """On this rank, with any shared experts that the host has fused in."""
    all_experts: int
    top_k: int
    hidden: int
    intermediate: int
    dtype: torch.dtype
    device: torch.device
    activation: ExpertActivation = ExpertActivation()  # noqa: RUF009 (it is immutable)
    scale: float = 1.0
    """What to multiply the routing weights by."""
    weighs_early: bool = False
    """Whether routing weights multiply gate's and up's results, as in Llama 4, and not down's."""
    has_bias: bool = False
    stored: tuple[EncodedWeight, ...] | None = None
    """None if the weights come in 16 bits. Otherwise the quantized matrices, so that storage can be
    made for them, or nothing if the checkpoint's config has to tell."""

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.activation.is_gated else ("up", "down")

    def shape(self, projection: str) -> tuple[int, int]:
        """Outputs and inputs."""
        sizes = self.intermediate, self.hidden
        return sizes[::-1] if projection == "down" else sizes


class Routed(NamedTuple):
    """The input of a layer of experts."""

    x: torch.Tensor
    """[tokens, hidden]"""
    ids: torch.Tensor
    """[tokens, top_k]. Skip a -1, which stands for another rank's expert or for padding."""
    weights: torch.Tensor
    """[tokens, top_k]"""
    gate_up_bias: torch.Tensor | None = None
    """[experts, 2 * intermediate] in fp32, with each gate followed by its up."""
    down_bias: torch.Tensor | None = None
    """[experts, hidden] in fp32."""


class ExpertsImplementation(WeightsImplementation, ABC):
    """Holds the weights of a layer's experts, and computes their weighted sum."""

    def __init__(self, layer: ExpertsLayer) -> None:
        self.layer = layer

    @abstractmethod
    def load(self, expert: int, projection: str, weight: torch.Tensor) -> None:
        """Take one matrix, as `LinearImplementation.load` takes a shard.

        The work may wait until `complete`.
        """

    @abstractmethod
    def apply(self, routed: Routed) -> torch.Tensor:
        """[tokens, hidden]. It is captured in CUDA graphs, so it must not wait for the GPU."""

    def load_encoded(
        self, expert: int, projection: str, matrix: StoredMatrix, weight: EncodedWeight
    ) -> None:
        """For `ExpertsLayer.stored`: take this rank's part of a quantized matrix."""
        raise NotImplementedError

    def complete(self) -> None:
        """Called once each matrix has come, and at the end of each update."""

    def check_update(self, weight: EncodedWeight | None) -> None:
        """Raise `AccelError` if a matrix could not be updated from this one, or from 16 bits."""

    def fill_at_random(self) -> None:
        """For `--load-format dummy`."""
        for expert, projection in itertools.product(
            range(self.layer.experts), self.layer.projections
        ):
            self.load(expert, projection, self.random_weight(projection))
        self.complete()

    def random_weight(self, projection: str) -> torch.Tensor:
        import torch

        layer = self.layer
        return randomize(
            torch.empty(layer.shape(projection), dtype=layer.dtype, device=layer.device)
        )
