"""Pass a quantized layer's tensors from the host's loader to a plugin.

The loader knows how to cut a weight for this rank, but not how to cut every kind of scale. So it
also gets a matrix of indices in the weight's place, and where those land tells the plugin which
values are its own.

The tensors decide what is quantized: a weight that comes in 16 bits stays so, whether or not the
host has recognised its name among the exclusions.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from sglang_accel_plugins.host.loading.staging import load_into, no_weight, receiving
from sglang_accel_plugins.layer_types import LinearLayer, StoredLinear, StoredMatrix

Shard = tuple[Hashable, ...]  # What the model tells the loader besides the tensor.
Cut = Callable[[torch.dtype], torch.Tensor]
"""Gives the layer's whole matrix in a type, with one tensor's values in their places."""


class Intake(ABC):
    """Becomes the `weight_loader` of a layer's empty `weight`."""

    def __init__(
        self,
        module: Any,
        layer: LinearLayer,
        implementation: StoredLinear,
        unquantized: dict[int, torch.Tensor],
    ) -> None:
        self.module, self._layer, self._implementation = module, layer, implementation
        self._unquantized = unquantized
        self.serving = self.is_quantized = self._is_trial = False
        self._needed = torch.ones(layer.outputs, dtype=torch.bool, device="cpu")
        self._missing = self._needed
        self.host_loader, module.weight.weight_loader = module.weight.weight_loader, self._weight

    @abstractmethod
    def _check_type(self, name: str, dtype: torch.dtype) -> None:
        """Asked first, since the host's loader fails obscurely on packed values."""

    @abstractmethod
    def _take(self, matrix: StoredMatrix, loaded: torch.Tensor, cut: Cut) -> None:
        """Take a weight, or in a trial only check it. `_missing` has lost its outputs."""

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        kept, self._missing, self._is_trial = self._missing, self._needed, True
        try:
            yield
        finally:
            self._missing, self._is_trial = kept, False

    def do_without(self, first_output: int) -> None:
        """For the last shards of a layer, where a checkpoint may leave them out."""
        self._needed[first_output:] = False

    def remove_scales(self) -> None:
        for name in self._implementation.scale_names:
            delattr(self.module, name)

    def check_loaded(self) -> None:
        if self._missing.any():
            first = int(self._missing.nonzero()[0])
            raise no_weight(self._layer.name, self._layer.shards, first)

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

        shard, layer = tuple(v for v in (*rest, *keywords.values()) if v is not None), self._layer
        with receiving():
            self._check_type(f"{self._name(shard)}.weight", loaded.dtype)
            matrix, filled = self._locate(self._name(shard), loaded, place)
            self._missing = self._missing & ~filled
            self._take(matrix, loaded, cut)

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
