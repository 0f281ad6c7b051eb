"""The intake for FP8 weights whose scales are tensors of their own."""

import functools
import itertools
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.inert import Inert
from sglang_accel_plugins.host.intake import Cut, Intake, Shard, shard_of
from sglang_accel_plugins.host.staging import ONE_AT_A_TIME
from sglang_accel_plugins.layer_types import StoredMatrix

_FP8 = torch.float8_e4m3fn


class Fp8Intake(Intake):
    """It is the `weight_loader` of the layer's scales too."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._matrices: dict[Shard, StoredMatrix] = {}
        self._types: dict[Shard, torch.dtype] = {}
        self._scales: dict[tuple[Shard, str], torch.Tensor] = {}
        for name in self._implementation.scale_names:
            nothing = torch.empty(0, device=self._layer.device)
            scale = torch.nn.Parameter(nothing, requires_grad=False)
            vars(scale)["weight_loader"] = functools.partial(self._scale, name)
            self._module.register_parameter(name, scale)

    def check_loaded(self) -> None:
        super().check_loaded()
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

    def _scale_of(self, shard: Shard, name: str) -> torch.Tensor | None:
        return self._scales.get((shard, name), self._scales.get(((), name)))

    def _scale(self, name: str, _: Any, loaded: torch.Tensor, *rest: Any, **keywords: Any) -> None:
        with ONE_AT_A_TIME:
            if isinstance(loaded, Inert):
                self._double()._scale(name, _, loaded.actual, *rest, **keywords)
                return
            before = self._scales
            self._scales = before | {(shard_of(rest, keywords), name): loaded.to("cpu", copy=True)}
            try:
                self._pass_scales()
            except AccelError:
                self._scales = before  # Or every later update would be refused for this one.
                raise

    def _pass_scales(self) -> None:
        for shard, name in itertools.product(self._matrices, self._implementation.scale_names):
            if (scale := self._scale_of(shard, name)) is not None:
                self._implementation.load_scale(self._matrices[shard], name, scale)

    def _check_type(self, name: str, dtype: torch.dtype) -> None:
        if dtype != _FP8 and (dtype.itemsize < 2 or not dtype.is_floating_point):
            raise AccelError(f"The checkpoint holds {name} as {dtype}, which is not FP8 (e4m3).")

    def _take(self, shard: Shard, matrix: StoredMatrix, loaded: torch.Tensor, cut: Cut) -> None:
        quantized, runs = loaded.dtype == _FP8, matrix.runs()
        if self.serving and any((start in self._unquantized) == quantized for start, _ in runs):
            raise AccelError(
                f"{matrix.name}.weight cannot be updated from {loaded.dtype}: an update cannot "
                "change which layers are in FP8."
            )
        values = cut(_FP8 if quantized else self._layer.dtype)
        keep = self._implementation.load if quantized else self._keep_unquantized
        for start, stop in runs:
            keep(start, values[start:stop])
        self._types[shard] = loaded.dtype
        if quantized:
            self.is_quantized, self._matrices[shard] = True, matrix
            self._pass_scales()
