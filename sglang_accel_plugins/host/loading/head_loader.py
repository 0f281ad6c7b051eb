"""With `--quantize-head`: offer the head to the plugins, and pass its weight to the one that asks.

An untied head is left an empty `weight`. A tied one keeps it for the embedding, and the plugin's
copy follows each load.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import head
from sglang_accel_plugins.host.loading.encoded import values
from sglang_accel_plugins.host.loading.loader import ONE_AT_A_TIME, refuse_codes
from sglang_accel_plugins.host.loading.origins import origin_of
from sglang_accel_plugins.host.loading.writes import Writes
from sglang_accel_plugins.layer_types import HeadLayer, LinearImplementation
from sglang_accel_plugins.utils.dummy import randomize
from sglang_accel_plugins.utils.finite import check_finite

logger = logging.getLogger(__name__)

_SLAB = 1 << 24  # Weights at a time on the GPU, where an update may find little room.


class HeadLoader:
    def __init__(
        self, module: Any, layer: HeadLayer, implementation: LinearImplementation, is_tied: bool
    ) -> None:
        self.implementation, self._module, self._layer = implementation, module, layer
        self._is_tied, self._has_come = is_tied, False
        self._is_trial: bool | None = None
        """None outside a load, as when only calibrated layers load again."""
        if not is_tied:
            weight = module.weight
            weight.data = weight.new_empty(0)
            self._host_loader, weight.weight_loader = weight.weight_loader, self._load

    @contextlib.contextmanager
    def loading(self, trial: bool, whole: bool) -> Iterator[None]:
        self._is_trial, self._has_come = trial, False
        try:
            yield
        finally:
            self._is_trial = None
        if whole and not (self._is_tied or self._has_come):
            raise AccelError(
                f"The checkpoint has no {self._layer.name}.weight. Check that it is whole and fits "
                "the model."
            )

    def follow_tied_weight(self, writes: Writes | None = None) -> None:
        """Quantize it again, unless `writes` show that it is as it was."""
        if self._is_tied and (writes is None or writes.has_reached(self._module.weight)):
            self._store(self._module.weight.data)

    def fill_at_random(self) -> None:
        if self._is_tied:
            self.follow_tied_weight()
        else:
            self._store(randomize(self._new_matrix(self._layer.device)))

    def _new_matrix(self, device: torch.device) -> torch.Tensor:
        layer = self._layer
        return torch.empty(layer.outputs, layer.inputs, dtype=layer.dtype, device=device)

    def _load(self, weight: Any, loaded: torch.Tensor) -> None:
        if self._is_trial is None:
            return
        with ONE_AT_A_TIME, _disable_current_modes():  # `Writes` need not watch this.
            origin, loaded = origin_of(loaded), values(loaded, torch.device("cpu"))
            refuse_codes(loaded, origin or self._layer.name, "but --quantize-head needs 16 bits")
            matrix = self._new_matrix(loaded.device)
            vars(matrix).update(vars(weight))
            self._host_loader(matrix, loaded)
            check_finite(f"{self._layer.name}.weight", matrix, origin)
            if not self._is_trial:
                self._store(matrix)
            self._has_come = True

    def _store(self, matrix: torch.Tensor) -> None:
        rows = max(_SLAB // self._layer.inputs, 1)
        for first in range(0, len(matrix), rows):
            self.implementation.load(first, matrix[first : first + rows].to(self._layer.device))


def offer(model: torch.nn.Module, model_config: Any, active: ActivePlugins) -> HeadLoader | None:
    stages = seams.PARALLEL.get()()
    if stages.pp_rank != stages.pp_size - 1:
        return None
    modules = head.find(model, model_config)
    if obstacle := head.obstacle(model, model_config, modules):
        logger.warning("--quantize-head leaves the head as it is, since %s.", obstacle)
        active.withhold(f"the head stays as it is, since {obstacle}", HeadLayer)
        return None
    name, module = next(reversed(modules.items()))
    weight = module.weight
    layer = HeadLayer(name, weight.shape[1], (len(weight),), weight.dtype, weight.device)
    if (implementation := active.offer(layer)) is None:
        return None
    for each in modules.values():
        each.quant_method = head.HeadMethod(implementation)
    is_own = len(modules) == 1 and isinstance(module, seams.HEAD.get())
    return HeadLoader(module, layer, implementation, head.is_tied(model_config) or not is_own)
