"""Take the scales of an FP8 checkpoint to the layers that got their weights.

They go by the checkpoint's names, since models' loaders drop them, fail on them, or rearrange a
weight without them.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.loading.fp8_intake import FP8, Fp8Intake
from sglang_accel_plugins.host.loading.kv_scales import KvScales, is_kv_scale
from sglang_accel_plugins.host.loading.origins import Origin
from sglang_accel_plugins.host.loading.writes import Writes


class Fp8Scales:
    def __init__(self, model: torch.nn.Module, intakes: list[Fp8Intake]) -> None:
        self._model, self._intakes = model, intakes
        self.of_kv_cache = KvScales(model)
        self._scales: dict[str, torch.Tensor] = {}
        self._codes: set[str] = set()
        self._destinations: dict[str, str] = {}

    def collect(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The loader still gets those of the weights, for the layers that SGLang serves."""
        self._scales, self._codes = {}, set()
        for name, tensor in tensors:
            if name.endswith("_scale"):
                self._scales[name] = tensor.to("cpu", copy=True)
            elif tensor.dtype == FP8:
                self._codes.add(name)
            if not is_kv_scale(name):
                yield name, tensor

    def deliver(self, writes: Writes, whole: bool, trial: bool) -> None:
        scales, self._scales = self._scales, {}
        placed = dict(writes.destinations)
        for intake in self._intakes:
            placed |= intake.destinations
        for name in sorted(self._codes & placed.keys()) if whole or trial else ():
            if not {f"{name}_scale", f"{name}_weight_scale"} & scales.keys():
                raise AccelError(
                    f"The checkpoint has no {name}_scale, which its FP8 weight needs. An update "
                    "has to bring the two in one call."
                )
        for intake in self._intakes:
            intake.take_scales(scales, whole)
        for name, origin in () if trial else writes.joined.items():
            _share_scale(self._model.get_submodule(name.rpartition(".")[0]), origin, scales)
        self._destinations |= placed
        self.of_kv_cache.take(scales, self._destinations, whole, trial)


def _share_scale(layer: Any, origin: Origin, scales: Mapping[str, torch.Tensor]) -> None:
    """SGLang joins the two down projections of latent attention, and keeps the first one's scale.

    So they are rounded again to the larger scale, as it does for q, k and v.
    """
    if layer.weight_scale.numel() > 1:
        return
    own = {name: float(scales[f"{name}_scale"]) for name in origin.stored}
    values, largest = layer.weight.float(), max(own.values())
    for name, rows in origin.rows():
        values[rows >= 0] *= own[name] / largest
    layer.weight.data.copy_(values)
    layer.weight_scale.data.fill_(largest)
