"""Pass a layer of experts from the host's loader to a plugin, a matrix at a time.

The host finds the rank's own expert for each matrix. The cut for tensor parallelism is made here.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.expert_types import ExpertsImplementation, ExpertsLayer
from sglang_accel_plugins.host.layers.experts_method import WEIGHTS
from sglang_accel_plugins.host.loading.encoded import EncodedTensor, values
from sglang_accel_plugins.host.loading.loader import ONE_AT_A_TIME, are_codes
from sglang_accel_plugins.host.loading.origins import Origin, origin_of
from sglang_accel_plugins.layer_types import StoredMatrix
from sglang_accel_plugins.utils.finite import check_finite


class ExpertsLoader:
    """It does for experts what a `WeightLoader` does for a linear layer."""

    def __init__(
        self,
        module: Any,
        layer: ExpertsLayer,
        implementation: ExpertsImplementation,
        on_loaded: Callable[[], object],
    ) -> None:
        self.layer, self._implementation, self._on_loaded = layer, implementation, on_loaded
        is_cut = not module.use_presharded_weights
        self._rank: int = module.moe_tp_rank if is_cut else 0
        self._ranks: int = module.moe_tp_size if is_cut else 1
        self._missing: set[tuple[int, str]]
        self._first: tuple[int, str] | None = None
        """The intermediate size of the first matrix that arrived, and its name."""
        self._is_trial = self.is_serving = False
        self.arrived: dict[str, torch.dtype | None] = {}
        self.expect_again()
        module._weight_loader_impl = self._load_one
        for weight in (getattr(module, name) for name in WEIGHTS):
            if weight.weight_loader == module.weight_loader_fused:
                weight.weight_loader = self._load_all

    @contextlib.contextmanager
    def loading(self, trial: bool) -> Iterator[None]:
        self.arrived, self._is_trial, before = {}, trial, (self._missing, self._first)
        if trial:
            self.expect_again()
        try:
            yield
        finally:
            if trial:
                (self._missing, self._first), self._is_trial = before, False
            else:
                self._implementation.complete()

    def fill_at_random(self) -> None:
        self._implementation.fill_at_random()

    def expect_again(self) -> None:
        self._missing = set(itertools.product(range(self.layer.experts), self.layer.projections))

    def is_whole(self) -> bool:
        return not self._missing

    def check_loaded(self) -> None:
        if self._missing:
            expert, projection = min(self._missing)
            raise AccelError(
                f"The checkpoint has no {projection} projection for this rank's expert {expert} of "
                f"{self.layer.name}. Check that it is whole and fits the model."
            )

    def _load_one(
        self, param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        projection = {"w1": self.layer.projections[0], "w3": "up", "w2": "down"}[shard_id]
        self._load(expert_id, projection, loaded_weight, origin_of(loaded_weight))

    def _load_all(self, param: Any, loaded_weight: Any, weight_name: str, shard_id: str) -> None:
        """In one tensor, in which the rows of gate and up alternate."""
        origin, projections = origin_of(loaded_weight), self.layer.projections
        if len(loaded_weight) != self.layer.experts:
            raise AccelError(
                f"{origin} has {len(loaded_weight)} experts, and this rank has "
                f"{self.layer.experts}. SGLang cannot load it with expert parallelism."
            )
        names = projections[-1:] if shard_id == "w2" else projections[:-1]
        for expert, matrix in enumerate(loaded_weight):
            for first, projection in enumerate(names):
                self._load(expert, projection, matrix[first :: len(names)], origin)

    def _load(self, expert: int, projection: str, loaded: Any, origin: Origin | None) -> None:
        with ONE_AT_A_TIME, _disable_current_modes():  # `Writes` need not watch this.
            part = self._own_part(projection, loaded, origin)
            is_intact = are_codes(loaded) or isinstance(loaded, EncodedTensor)
            if is_intact and origin and origin.is_encoded and self.layer.stored is not None:
                self._take_encoded(expert, projection, part, origin)
            else:
                self._take_plain(expert, projection, part, loaded, origin)
            self.arrived |= dict.fromkeys(origin.stored if origin else (), loaded.dtype)
            if self._missing == {(expert, projection)} and not self._is_trial:
                self._implementation.complete()
                self._on_loaded()
            self._missing.discard((expert, projection))

    def _own_part(self, projection: str, loaded: torch.Tensor, origin: Origin | None) -> slice:
        """Along the intermediate axis. The host pads some models, and the part is then short."""
        layer, shape = self.layer, tuple(loaded.shape)
        whole, *hidden = shape[::-1] if projection == "down" else shape
        if hidden != [layer.hidden] or whole > layer.intermediate * self._ranks:
            raise AccelError(
                f"{origin or layer.name} gives an expert's {projection} projection the shape "
                f"{shape}, which does not fit the model."
            )
        size, name = self._first = self._first or (whole, str(origin or layer.name))
        if whole != size:
            raise AccelError(
                f"{origin or layer.name} gives an expert the intermediate size {whole}, and {name} "
                f"gave one {size}. All experts of a layer have the same."
            )
        return slice(self._rank * layer.intermediate, (self._rank + 1) * layer.intermediate)

    def _take_plain(
        self, expert: int, projection: str, part: slice, loaded: torch.Tensor, origin: Origin | None
    ) -> None:
        layer, name = self.layer, origin or self.layer.name
        if are_codes(loaded):
            raise AccelError(
                f"The checkpoint holds {name} as {loaded.dtype}, so it is quantized, but not in a "
                "format that its config names for it."
            )
        if layer.stored is not None and not self.is_serving:
            raise AccelError(
                f"{name} came in 16 bits, but the other experts of {layer.name} are quantized. If "
                "it is a shared expert, add --disable-shared-experts-fusion."
            )
        loaded = values(loaded, layer.device)
        own = (loaded[:, part] if projection == "down" else loaded[part]).to(
            layer.device, layer.dtype
        )
        check_finite(layer.name, own, origin)
        if self._is_trial:
            self._implementation.check_update(None)
        else:
            outputs, inputs = layer.shape(projection)
            padded = functional.pad(own, (0, inputs - own.shape[1], 0, outputs - len(own)))
            self._implementation.load(expert, projection, padded.contiguous())

    def _take_encoded(self, expert: int, projection: str, part: slice, origin: Origin) -> None:
        for name, rows in origin.rows():
            (n, k), _, weight = origin.stored[name]
            assert weight is not None
            rows, first_column = (rows, part.start) if projection == "down" else (rows[part], 0)
            outputs = (rows >= 0).nonzero()[:, 0]
            place = (outputs, rows[outputs], first_column)
            if self._is_trial:
                self._implementation.check_update(weight)
            elif len(outputs):
                matrix = StoredMatrix(name.removesuffix(".weight"), (n, k), *place)
                self._implementation.load_encoded(expert, projection, matrix, weight)
