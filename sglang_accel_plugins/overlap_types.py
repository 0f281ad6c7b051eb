"""A tensor-parallel model as a plugin is offered it, to overlap its communication and products.

In an overlapped prefill, each rank holds one of equal, consecutive parts of the tokens between
layers. A layer that gathers starts from that part, and a layer that scatters ends in it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sglang_accel_plugins.layer_types import Implementation, StaticFp8

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class ParallelLinear:
    """This rank's part of a loaded linear layer."""

    name: str
    gathers: bool
    """Whether the ranks split its outputs. Otherwise they split its inputs, and it scatters."""
    inputs: int
    multiply: Callable[[torch.Tensor], torch.Tensor]
    """The layer's own product, with its bias, for any rows."""
    biased: bool = False
    bias: torch.Tensor | None = None
    """In a layer that scatters, only the first rank has it."""
    weight: torch.Tensor | None = None
    """[outputs, inputs], if it is not quantized. This is the layer's own tensor."""
    fp8: StaticFp8 | None = None


@dataclass(frozen=True)
class ParallelModel:
    name: str
    blocks: Sequence[Sequence[ParallelLinear]]
    """For each decoder layer, its layers in the order of use. They gather and scatter in turn."""
    dtype: torch.dtype
    device: torch.device
    most_tokens: int
    """The largest prefill to prepare for. A larger one may still come."""
    group: ProcessGroup
    cpu_group: ProcessGroup
    """The same ranks, over gloo."""
    all_reduce: Callable[[torch.Tensor], torch.Tensor]
    """What follows a scattering layer's product on the host's own path."""


class Overlap(ABC):
    """One way to run a prefill. It runs under CUDA graphs too."""

    @abstractmethod
    def padded(self, tokens: int) -> int:
        """The rows that the ranks share for so many tokens. Their number divides it."""

    @abstractmethod
    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        """The product of all ranks' parts, padding included."""

    @abstractmethod
    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        """From [tokens, inputs] with no padding: this rank's part of the sum of the products."""


class OverlapPlan(Implementation, ABC):
    details: Mapping[str, Any]
    """Further keys for the report."""

    @abstractmethod
    def choose(self, tokens: int) -> Overlap | None:
        """None keeps the host's path. All ranks have to answer alike."""
