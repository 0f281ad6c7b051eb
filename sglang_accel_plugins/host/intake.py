"""Pass a quantized layer's tensors from the host's loader to a plugin.

The loader knows how to cut a weight for this rank, but not how to cut every kind of scale. So it
also gets a matrix of indices in the weight's place, and where those land tells the plugin which
values are its own.

The tensors decide what is quantized: a weight that comes in 16 bits stays so, whether or not the
host has recognised its name among the exclusions.
"""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.inert import Inert
from sglang_accel_plugins.host.staging import ONE_AT_A_TIME, load_into
from sglang_accel_plugins.layer_types import LinearLayer, StoredLinear, StoredMatrix

Shard = tuple[Hashable, ...]  # What the model tells the loader besides the tensor.
Cut = Callable[[torch.dtype], torch.Tensor]
"""Gives the layer's whole matrix in a type, with one tensor's values in their places."""


def refuse_quantized(name: str, weight: Any) -> None:
    """Guard a 16-bit layer. The host's loader would cast FP8 values and drop their scale."""
    if (host_loader := getattr(weight, "weight_loader", None)) is None:
        return

    @functools.wraps(host_loader)
    def load(parameter: Any, loaded: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if loaded.element_size() < 2:
            raise AccelError(
                f"The checkpoint holds {name}.weight as {loaded.dtype}, but the layer is 16-bit. "
                "Check whether the checkpoint's config excludes it by mistake."
            )
        return host_loader(parameter, loaded, *arguments, **keywords)

    weight.weight_loader = load


class Intake(ABC):
    """Becomes the `weight_loader` of a layer's empty `weight`."""

    def __init__(
        self,
        module: Any,
        layer: LinearLayer,
        implementation: StoredLinear,
        unquantized: dict[int, torch.Tensor],
    ) -> None:
        self._module, self._layer, self._implementation = module, layer, implementation
        self._unquantized = unquantized
        self.serving = self.is_quantized = False
        self._missing = torch.ones(layer.outputs, dtype=torch.bool, device="cpu")
        self.host_loader, module.weight.weight_loader = module.weight.weight_loader, self._weight

    @abstractmethod
    def _check_type(self, name: str, dtype: torch.dtype) -> None:
        """Asked first, since the host's loader fails obscurely on packed values."""

    @abstractmethod
    def _take(self, shard: Shard, matrix: StoredMatrix, loaded: torch.Tensor, cut: Cut) -> None:
        """Take a weight. `_missing` does not have its outputs any more."""

    def do_without(self, first_output: int) -> None:
        """For the last shards of a layer, where a checkpoint may leave them out."""
        self._missing[first_output:] = False

    def remove_scales(self) -> None:
        for name in self._implementation.scale_names:
            delattr(self._module, name)

    def check_loaded(self) -> None:
        if self._missing.any():
            first = int(self._missing.nonzero()[0])
            raise AccelError(
                f"The checkpoint gave no complete weight for {self._layer.name} (output {first}). "
                "Check that it is whole and fits the model."
            )

    def _name(self, shard: Shard) -> str:
        """As a checkpoint calls the matrix."""
        name, names = self._layer.name, self._layer.shard_names
        if not shard:
            return name
        known: dict[Hashable, str] = dict([*zip("qkv", names, strict=False), *enumerate(names)])
        return known[shard[0]] if shard[0] in known and name not in names else f"{name}[{shard[0]}]"

    def _weight(self, weight: Any, loaded: torch.Tensor, *rest: Any, **keywords: Any) -> None:
        def place(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            load_into(target, weight, self.host_loader, source, *rest, **keywords)
            return target

        def cut(dtype: torch.dtype) -> torch.Tensor:
            size = (layer.outputs, layer.inputs)
            return place(loaded, torch.zeros(size, dtype=dtype, device=layer.device))

        shard, layer = shard_of(rest, keywords), self._layer
        with ONE_AT_A_TIME:
            if isinstance(loaded, Inert):
                self._double()._weight(weight, loaded.actual, *rest, **keywords)
                return
            self._check_type(f"{self._name(shard)}.weight", loaded.dtype)
            matrix, filled = self._locate(self._name(shard), loaded, place)
            self._missing &= ~filled
            self._take(shard, matrix, loaded, cut)

    def _double(self) -> Any:
        """A copy with weights of its own, on which an update can be tried."""
        return copy.deepcopy(self, {id(kept): kept for kept in (self._module, self.host_loader)})

    def _keep_unquantized(self, start: int, values: torch.Tensor) -> None:
        if start in self._unquantized:
            self._unquantized[start].copy_(values)
        else:
            self._unquantized[start] = values.clone()

    def _locate(
        self,
        name: str,
        loaded: torch.Tensor,
        place: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> tuple[StoredMatrix, torch.Tensor]:
        """Also says which outputs the loader fills, its padding included."""

        def indices(count: int, room: int, axis: int) -> torch.Tensor:
            """-1 where the loader pads with zeros, and -2 where it writes nothing."""
            source = torch.arange(1, count + 1, device="cpu").unsqueeze(1 - axis)
            target = torch.full((room,), -1, device=self._layer.device).unsqueeze(1 - axis)
            return place(source, target).flatten().cpu() - 1

        (height, width), layer = loaded.shape, self._layer
        if width == layer.inputs:
            rows, first_column = indices(height, layer.outputs, 0), 0
        else:
            rows = torch.arange(layer.outputs, device="cpu")
            first_column = max(int(indices(width, layer.inputs, 1)[0]), 0)
        outputs = (rows >= 0).nonzero()[:, 0]
        return StoredMatrix(name, (height, width), outputs, rows[outputs], first_column), rows > -2


def shard_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Shard:
    return tuple(value for value in (*arguments, *keywords.values()) if value is not None)
