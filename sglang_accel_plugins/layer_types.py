"""The layers that plugins are offered, and what they may answer with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

_SHARDS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def shard_names(layer: str, count: int) -> tuple[str, ...]:
    parent, dot, own = layer.rpartition(".")
    known = _SHARDS.get(own, ())
    return tuple(parent + dot + name for name in (known if len(known) == count else (own,) * count))


@dataclass(frozen=True)
class LinearLayer:
    """This rank's part of a linear layer, before it has weights."""

    name: str
    inputs: int
    shards: tuple[int, ...]
    """Output widths of the matrices that the host fuses into this layer, such as q, k and v."""
    dtype: torch.dtype
    device: torch.device

    @property
    def outputs(self) -> int:
        return sum(self.shards)

    @property
    def shard_names(self) -> tuple[str, ...]:
        """What most checkpoints call each shard."""
        return shard_names(self.name, len(self.shards))


class HeadLayer(LinearLayer):
    """This rank's part of the layer that computes logits. Its `load` gets some rows at a time."""


@dataclass(frozen=True)
class NormLayer:
    """An RMSNorm: x / sqrt(mean(x²) + epsilon) * weight, along the last dimension."""

    name: str
    width: int
    epsilon: float
    plus_one: bool
    """Whether it multiplies by 1 + weight, as Gemma does."""
    weight_dtype: torch.dtype


@dataclass(frozen=True)
class GateLayer:
    """An activation: `function` of the first half of the last dimension, times the second."""

    name: str
    function: Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class LeftAlone:
    """A plugin's answer for a layer that it does not take. The report counts these by reason."""

    reason: str


class Implementation:
    """Computes one layer in place of the host, under CUDA graphs and torch.compile too."""

    backend: str
    """Named in the report. "reference" means plain PyTorch."""
    note: str | None = None
    """How this layer differs from what was asked for. The report counts these."""
    layers: int = 1
    """How many layers the report counts for it."""


class NormImplementation(Implementation, ABC):
    @abstractmethod
    def accepts(self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor) -> bool:
        """Asked before each call. Where it says no, the host's PyTorch code computes."""

    @abstractmethod
    def apply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The norm of [tokens, width], as a new tensor."""

    @abstractmethod
    def add_and_apply(self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> None:
        """Overwrite `residual` with its sum with `x`, and `x` with the norm of that sum."""


class GateImplementation(Implementation, ABC):
    @abstractmethod
    def accepts(self, x: torch.Tensor) -> bool:
        """Asked before each call. Where it says no, the host's PyTorch code computes."""

    @abstractmethod
    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """From [..., 2 * width] to [..., width]."""

    def yields(self, x: torch.Tensor) -> bool:
        """Whether to leave an accepted call to the host's GPU kernel, which is faster at it.

        That kernel needs a dense tensor. This is not asked under torch.compile.
        """
        return False


Norm = Callable[
    ["torch.Tensor", "torch.Tensor | None", "torch.Tensor", float],
    tuple["torch.Tensor", "torch.Tensor | None"],
]
"""From [tokens, width], a residual to add first, the weight and epsilon: the result and the sum."""


class WeightsImplementation(Implementation):
    """Holds a layer's weights in place of the host."""

    stored_bytes: int = 0
    bytes_in_dtype: int = 0
    """Those of `stored_bytes` that have the layer's type, which a dry run widens to fp32."""
    scratch_bytes: int = 0
    """Memory that a GEMM needs for a moment. The host keeps it out of the KV cache."""

    def measure(self, x: Any, earlier: torch.Tensor | None) -> torch.Tensor:
        """For `accel_calibration`: add the first argument of `apply` to the statistics so far."""
        raise NotImplementedError

    def calibrate(self, statistics: torch.Tensor | None) -> None:
        """Take the last result of `measure`, on the CPU. The host then loads each weight.

        It is empty if the text did not reach this layer, and None if the text could not run.
        """
        raise NotImplementedError


class LinearImplementation(WeightsImplementation, ABC):
    """Holds one linear layer's weights, and computes its GEMM."""

    mixes_rows: bool = False
    """Whether a token's result depends on the other tokens, so that a batch cannot be cut up."""

    @abstractmethod
    def load(self, first_output: int, weight: torch.Tensor) -> None:
        """Take one shard, [outputs, inputs]. Called again when weights are updated.

        `weight` is valid only during the call. Write into storage that was made beforehand,
        since CUDA graphs hold its address.
        """

    @abstractmethod
    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Multiply [..., inputs] to [..., outputs]."""

    def fuse_norm(self) -> Norm | None:
        """A replacement for the RMSNorm before this layer. Only `apply` gets its result."""
        return None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        """Say whether `apply` from now on returns SiLU of its first shard times the second.

        Only `following.apply` gets that result, so it may be quantized.
        """
        return False


@dataclass(frozen=True)
class StoredMatrix:
    """One weight of a checkpoint, and which of its values this rank's layer took."""

    name: str
    shape: tuple[int, int]
    outputs: torch.Tensor
    """The layer's outputs that came from it, as indices."""
    rows: torch.Tensor
    """For each of those, its row in the weight."""
    first_column: int

    def runs(self) -> list[tuple[int, int]]:
        """The start and the stop of each stretch of consecutive `outputs`."""
        pieces = self.outputs.tensor_split((self.outputs.diff() != 1).nonzero()[:, 0] + 1)
        return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece)]


class EncodedWeight(ABC):
    """A matrix that a checkpoint holds in a form that only its plugin can read."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def as_stored(self) -> torch.Tensor | None:
        """For ModelOpt's FP8, which the host reads too: the codes, for the layers that it keeps."""
        return None

    @abstractmethod
    def decode(self) -> torch.Tensor:
        """Its values, for a layer that the plugin does not get."""


@dataclass(frozen=True)
class StaticFp8:
    """A layer's own tensors, where its input and its weight have fixed FP8 scales."""

    codes: torch.Tensor
    scales: torch.Tensor
    """One for each of equal, consecutive groups of outputs."""
    input_scale: torch.Tensor
    """The layer also takes its input in FP8 of this scale."""
    gated_scale: torch.Tensor | None
    """If given, the layer returns SiLU of its first half times the second, in FP8 of this scale."""


class StoredLinear(LinearImplementation):
    """A layer that the checkpoint holds already quantized.

    What `accel_weights` has made goes to `load_encoded`, and `load` gets only updates in 16 bits.
    An update is first tried on a `copy.deepcopy` of the layer, which may raise `AccelError`.
    """

    def load_encoded(self, matrix: StoredMatrix, weight: EncodedWeight) -> None:
        """Take this rank's part of a weight. The work may wait until `complete`."""
        raise NotImplementedError

    def complete(self) -> None:
        """Called once each shard has come, and again after each updated one."""

    @abstractmethod
    def fill_at_random(self) -> None:
        """For `--load-format dummy`. A layer that then has no `stored_bytes` stays 16-bit."""

    def apply_shards(
        self, x: torch.Tensor, bias: torch.Tensor | None
    ) -> Sequence[torch.Tensor] | None:
        """`apply` with a tensor for each shard, where that is faster. None means: use `apply`.

        Asked where the model would split the result, and then copy the parts to make them dense.
        """
        return None

    def static_fp8(self) -> StaticFp8 | None:
        """Lets another plugin send the input between ranks in FP8, or multiply by itself."""
        return None
