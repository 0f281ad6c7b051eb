"""Pass a quantized layer's weights and scales from the host's loader to a plugin.

The loader knows how to cut a weight for this rank, but not how to cut every kind of scale. So it
also gets a matrix of indices in the weight's place, and where those land tells the plugin which
scales are its own.

The tensors decide what is quantized: a weight that comes in 16 bits stays so, whether or not the
host has recognised its name among the exclusions.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.staging import ONE_AT_A_TIME, load_into
from sglang_accel_plugins.layer_types import LinearLayer, StoredLinear, StoredMatrix

_FP8 = torch.float8_e4m3fn
_SHARD_NAMES: dict[str, dict[Hashable, str]] = {
    "qkv_proj": {"q": "q_proj", "k": "k_proj", "v": "v_proj"},
    "gate_up_proj": {0: "gate_proj", 1: "up_proj"},
}
Shard = tuple[Hashable, ...]  # What the model tells the loader besides the tensor.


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


class Intake:
    """Becomes the `weight_loader` of a layer's empty `weight`, and of its scales."""

    def __init__(
        self,
        module: Any,
        layer: LinearLayer,
        implementation: StoredLinear,
        unquantized: dict[int, torch.Tensor],
    ) -> None:
        self._module, self._layer, self._implementation = module, layer, implementation
        self._unquantized = unquantized
        self.serving = False
        self._missing = torch.ones(layer.outputs, dtype=torch.bool, device="cpu")
        self._matrices: dict[Shard, StoredMatrix] = {}
        self._types: dict[Shard, torch.dtype] = {}
        self._scales: dict[tuple[Shard, str], torch.Tensor] = {}
        self.host_loader, module.weight.weight_loader = module.weight.weight_loader, self._weight
        for name in implementation.scale_names:
            scale = torch.nn.Parameter(torch.empty(0, device=layer.device), requires_grad=False)
            vars(scale)["weight_loader"] = functools.partial(self._scale, name)
            module.register_parameter(name, scale)

    @property
    def is_quantized(self) -> bool:
        return _FP8 in self._types.values()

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
        for shard, name in itertools.product(self._types, self._implementation.scale_names):
            if self._types[shard] == _FP8 and self._scale_of(shard, name) is None:
                raise AccelError(
                    f"The checkpoint has no {self._name(shard)}.{name}, which its FP8 weight needs."
                )
            if (
                self._types[shard] != _FP8
                and name == "weight_scale"
                and (shard, name) in self._scales
            ):
                raise AccelError(
                    f"The checkpoint has {self._name(shard)}.{name}, but that weight is "
                    f"{self._types[shard]}. It may have been cast from FP8 without its scale."
                )

    def _name(self, shard: Shard) -> str:
        """As a checkpoint calls the matrix."""
        parent, dot, own = self._layer.name.rpartition(".")
        if not shard:
            return self._layer.name
        return parent + dot + _SHARD_NAMES.get(own, {}).get(shard[0], f"{own}[{shard[0]}]")

    def _scale_of(self, shard: Shard, name: str) -> torch.Tensor | None:
        return self._scales.get((shard, name), self._scales.get(((), name)))

    def _scale(self, name: str, _: Any, loaded: torch.Tensor, *rest: Any, **keywords: Any) -> None:
        with ONE_AT_A_TIME:
            before = self._scales
            self._scales = before | {(_shard(rest, keywords), name): loaded.to("cpu", copy=True)}
            try:
                self._pass_scales()
            except AccelError:
                self._scales = before  # Or every later update would be refused for this one.
                raise

    def _pass_scales(self) -> None:
        for shard, name in itertools.product(self._matrices, self._implementation.scale_names):
            if (scale := self._scale_of(shard, name)) is not None:
                self._implementation.load_scale(self._matrices[shard], name, scale)

    def _weight(self, weight: Any, loaded: torch.Tensor, *rest: Any, **keywords: Any) -> None:
        def place(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            load_into(target, weight, self.host_loader, source, *rest, **keywords)
            return target

        shard, layer = _shard(rest, keywords), self._layer
        with ONE_AT_A_TIME:
            self._check_type(shard, loaded.dtype)
            matrix, filled = self._locate(self._name(shard), loaded, place)
            dtype = _FP8 if loaded.dtype == _FP8 else layer.dtype
            runs = _runs(matrix.outputs)
            if self.serving and any((s in self._unquantized) == (dtype == _FP8) for s, _ in runs):
                raise AccelError(
                    f"{matrix.name}.weight cannot be updated from {loaded.dtype}: an update cannot "
                    "change which layers are in FP8."
                )
            size = (layer.outputs, layer.inputs)
            values = place(loaded, torch.zeros(size, dtype=dtype, device=layer.device))
            for start, stop in runs:
                if dtype == _FP8:
                    self._implementation.load(start, values[start:stop])
                elif start in self._unquantized:
                    self._unquantized[start].copy_(values[start:stop])
                else:
                    self._unquantized[start] = values[start:stop].clone()
            self._missing &= ~filled
            self._types[shard] = loaded.dtype
            if dtype == _FP8:
                self._matrices[shard] = matrix
                self._pass_scales()

    def _check_type(self, shard: Shard, dtype: torch.dtype) -> None:
        name = f"{self._name(shard)}.weight"
        if dtype != _FP8 and (dtype.itemsize < 2 or not dtype.is_floating_point):
            raise AccelError(f"The checkpoint holds {name} as {dtype}, which is not FP8 (e4m3).")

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


def _shard(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Shard:
    return tuple(value for value in (*arguments, *keywords.values()) if value is not None)


def _runs(indices: torch.Tensor) -> list[tuple[int, int]]:
    """Start and stop of each stretch of consecutive numbers."""
    pieces = indices.tensor_split((indices.diff() != 1).nonzero()[:, 0] + 1)
    return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece)]
