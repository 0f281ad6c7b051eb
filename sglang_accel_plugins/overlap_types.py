"""Types for a plugin that overlaps a tensor-parallel model's communication with its GEMMs.

Between layers, each rank holds an equal, consecutive part of an overlapped prefill's tokens. A
column-parallel layer all-gathers those parts, and a row-parallel layer reduce-scatters into them.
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
    """True for a column-parallel layer, which gathers. A row-parallel layer scatters."""
    inputs: int
    multiply: Callable[[torch.Tensor], torch.Tensor]
    """The layer's own GEMM, with its bias, for any number of tokens."""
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
    """Each decoder layer's linear layers, in the order of use. They gather and scatter in turn."""
    dtype: torch.dtype
    device: torch.device
    most_tokens: int
    """The largest prefill to prepare for. A larger one may still come."""
    group: ProcessGroup
    cpu_group: ProcessGroup
    """The same ranks, over gloo."""
    all_reduce: Callable[[torch.Tensor], torch.Tensor]
    """The all-reduce that follows a row-parallel GEMM in stock SGLang."""


class Overlap(ABC):
    """One implementation of an overlapped prefill. It must also work under CUDA graphs."""

    @abstractmethod
    def padded(self, tokens: int) -> int:
        """The token count after padding, which is a multiple of the number of ranks."""

    @abstractmethod
    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        """All-gather `part` and run the GEMM. The output includes the padding."""

    @abstractmethod
    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        """Run the GEMM on an unpadded [tokens, inputs], and reduce-scatter its padded output."""


class OverlapPlan(Implementation, ABC):
    details: Mapping[str, Any]
    """Further keys for the report."""

    @abstractmethod
    def choose(self, tokens: int) -> Overlap | None:
        """None keeps SGLang's own path. All ranks must give the same answer."""
