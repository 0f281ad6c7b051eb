"""What a checkpoint format supplies.

Every engine and `inspect` import the formats, so a format imports torch only to read tensors.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sglang_accel_plugins import Checkpoint, EncodedWeight, ModelFiles
from sglang_accel_plugins.quant.scheme import Scheme

if TYPE_CHECKING:
    import torch

    from sglang_accel_plugins.quant.matrix import QuantizedMatrix

Tensors = Iterable[tuple[str, "torch.Tensor"]]
Weights = Iterable[tuple[str, "torch.Tensor | SavedWeight"]]


class SavedWeight(EncodedWeight):
    """The tensors in which a checkpoint holds one matrix. They may come in any order."""

    g_idx: torch.Tensor | None = None
    """For act-order: each column's group, on the CPU."""

    def __init__(self, name: str, scheme: Scheme) -> None:
        self.name, self.scheme = name, scheme
        self.parts: dict[str, torch.Tensor] = {}

    def add(self, part: str, tensor: torch.Tensor) -> None:
        # The loaders that read straight to the GPU use their memory again.
        self.parts[part] = tensor.clone() if tensor.is_cuda else tensor

    @abstractmethod
    def unpack(self, device: torch.device | None = None) -> QuantizedMatrix:
        """Check the parts, and undo their packing. Any heavy work belongs on `device`."""

    def decode(self) -> torch.Tensor:
        return self.unpack().checked(self.name).dequantize()


@dataclass(frozen=True)
class Format:
    method: str
    """As in the `Checkpoint` that it describes."""
    describe: Callable[[ModelFiles], Checkpoint | None]
    read: Callable[[Checkpoint, Sequence[str], Tensors], Weights]
    """Given the files and their tensors, it joins those of each quantized matrix."""
    scheme_for: Callable[[Checkpoint, str], Scheme | None]
    """By a module's name, as far as the config tells. Real weights overrule it."""
