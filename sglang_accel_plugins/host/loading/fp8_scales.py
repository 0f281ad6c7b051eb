"""The scales of a model that the host has built as FP8. A plugin's layers have theirs already.

They go by the checkpoint's names, since models' loaders drop them, fail on them, or rearrange a
weight without them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.layers.linear import parent_of
from sglang_accel_plugins.host.loading.experts_loader import ExpertsLoader
from sglang_accel_plugins.host.loading.loader import WeightLoader
from sglang_accel_plugins.host.loading.origins import Origin, origin_of
from sglang_accel_plugins.host.loading.writes import Writes
from sglang_accel_plugins.layer_types import StoredLinear

FP8 = torch.float8_e4m3fn


class Fp8Scales:
    def __init__(
        self,
        model: torch.nn.Module,
        loaders: Mapping[Any, WeightLoader | ExpertsLoader],
        static: bool,
    ) -> None:
        self._model, self._loaders = model, loaders
        self._names = ("weight_scale", "input_scale") if static else ("weight_scale",)
        self._scales: dict[str, torch.Tensor] = {}
        self._codes: set[str] = set()
        self._held: set[str] = set()
        """The checkpoint's weights that are known to go to a plugin's layer."""
        for module, loader in loaders.items():
            for name in _scale_places(module, loader, self._names):
                nothing = torch.empty(0, dtype=torch.float32, device=loader.layer.device)
                setattr(module, name, place := torch.nn.Parameter(nothing, False))
                vars(place)["weight_loader"] = self._note_scale

    def _note_scale(self, place: Any, scale: torch.Tensor, *rest: Any, **keywords: Any) -> None:
        for name in origin.stored if (origin := origin_of(scale)) else ():
            self._held.add(f"{parent_of(name)}.weight")

    def collect(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's loader still gets them too, for SGLang's own FP8 layers."""
        self._scales, self._codes = {}, set()
        for name, tensor in tensors:
            if name.endswith("_scale"):
                self._scales[name] = tensor.to("cpu", copy=True)
            elif tensor.dtype == FP8:
                self._codes.add(name)
            yield name, tensor

    def deliver(self, writes: Writes, whole: bool, trial: bool) -> None:
        scales, self._scales = self._scales, {}
        arrived = {n: own for loader in self._loaders.values() for n, own in loader.arrived.items()}
        for name in (
            sorted(self._codes & {*writes.destinations, *arrived}) if whole or trial else ()
        ):
            if not {f"{name}_scale", f"{name}_weight_scale"} & scales.keys():
                raise AccelError(
                    f"The checkpoint has no {name}_scale, which its FP8 weight needs. An update "
                    "has to bring the two in one call."
                )
        self._check_held(arrived, scales, whole)
        for name, origin in () if trial else writes.joined.items():
            _share_scale(self._model.get_submodule(parent_of(name)), origin, scales)

    def _check_held(
        self, arrived: Mapping[str, torch.dtype | None], scales: Mapping[str, Any], whole: bool
    ) -> None:
        self._held |= arrived.keys()
        for name in sorted(self._held):
            dtype = arrived.get(name)
            if dtype not in (None, FP8) and f"{name}_scale" in scales:
                raise AccelError(
                    f"The checkpoint has {name}_scale, but that weight is {dtype}. It may have "
                    "been cast from FP8 without its scale."
                )
            for scale in (name.removesuffix("weight") + own for own in self._names):
                if whole and dtype == FP8 and scale not in scales:
                    raise AccelError(f"The checkpoint has no {scale}, which its FP8 weight needs.")
                if not whole and scale in scales and name not in arrived:
                    raise AccelError(f"An update has to bring {scale} in one call with {name}.")


def _scale_places(module: Any, loader: Any, names: Sequence[str]) -> Sequence[str]:
    """The parameters that the model's loader looks for, one for each scale."""
    if not isinstance(loader, ExpertsLoader):
        return names if isinstance(module.quant_method.implementation, StoredLinear) else ()
    return () if loader.layer.stored is None else ("w13_weight_scale", "w2_weight_scale")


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
