"""The intake for FP8 weights whose scales are tensors of their own."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.loading.finite import check_finite
from sglang_accel_plugins.host.loading.loader import Cut, Intake
from sglang_accel_plugins.host.loading.origins import origin_of
from sglang_accel_plugins.layer_types import StoredMatrix

FP8 = torch.float8_e4m3fn


class Fp8Intake(Intake):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._matrices: dict[int, StoredMatrix] = {}
        """Those in FP8, by their first outputs."""
        self._plain: dict[str, torch.dtype] = {}
        self.destinations: dict[str, str] = {}
        """This layer's weight, for each of the checkpoint's tensors that it took."""
        # The loader looks for a place for each scale. They come through `take_scales`.
        for name in self._implementation.scale_names:
            nothing = torch.empty(0, device=self._layer.device)
            scale = torch.nn.Parameter(nothing, requires_grad=False)
            vars(scale)["weight_loader"] = lambda *_, **__: None
            self.module.register_parameter(name, scale)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        kept = self._matrices
        try:
            with super().trial():
                yield
        finally:
            self._matrices = kept

    def take_scales(self, scales: Mapping[str, torch.Tensor], whole: bool) -> None:
        """`scales` are the checkpoint's, for all layers."""
        plain, self._plain = self._plain, {}
        for name, dtype in plain.items():
            if f"{name}_scale" in scales:
                raise AccelError(
                    f"The checkpoint has {name}_scale, but that weight is {dtype}. It may have "
                    "been cast from FP8 without its scale."
                )
        wanted = {
            (first, name): f"{matrix.name}.{name}"
            for first, matrix in self._matrices.items()
            for name in self._implementation.scale_names
        }
        given = {key: scales[name] for key, name in wanted.items() if name in scales}
        is_copy = given and self._is_trial
        target = copy.deepcopy(self._implementation) if is_copy else self._implementation
        for (first, name), scale in given.items():
            target.load_scale(self._matrices[first], name, scale)
        if whole and (missing := [name for name in wanted.values() if name not in scales]):
            raise AccelError(f"The checkpoint has no {missing[0]}, which its FP8 weight needs.")

    def _check_type(self, name: str, dtype: torch.dtype) -> None:
        if dtype != FP8 and (dtype.itemsize < 2 or not dtype.is_floating_point):
            raise AccelError(f"The checkpoint holds {name} as {dtype}, which is not FP8 (e4m3).")

    def _take(self, matrix: StoredMatrix, loaded: torch.Tensor, cut: Cut) -> None:
        quantized, runs, origin = loaded.dtype == FP8, matrix.runs(), origin_of(loaded)
        if self.serving and any((start in self._unquantized) == quantized for start, _ in runs):
            raise AccelError(
                f"{matrix.name}.weight cannot be updated from {loaded.dtype}: an update cannot "
                "change which layers are in FP8."
            )
        values = cut(FP8 if quantized else self._layer.dtype)
        check_finite(f"{matrix.name}.weight", values, origin)
        names = list(origin.stored if origin else ())
        self.destinations |= dict.fromkeys(names, f"{self._layer.name}.weight")
        if quantized:
            self._follow(matrix, loaded)
        elif len(names) == 1:  # With more, the loader may have applied the scale.
            self._plain[names[0]] = loaded.dtype
        keep = self._implementation.load if quantized else self._keep_unquantized
        for start, stop in () if self._is_trial else runs:
            keep(start, values[start:stop])

    def _follow(self, matrix: StoredMatrix, loaded: torch.Tensor) -> None:
        """Note which rows of the checkpoint's own matrices the layer has got."""
        if (origin := origin_of(loaded)) is None:
            raise AccelError(
                f"{matrix.name}.weight is FP8 that is not known to be from the checkpoint, so its "
                "scales cannot be found."
            )
        self.is_quantized, renewed = True, set(matrix.outputs.tolist())
        self._matrices = {n: old for n, old in self._matrices.items() if n not in renewed}
        for name, stored_rows in origin.rows():
            rows, (height, width) = stored_rows[matrix.rows], origin.stored[name][0]
            if len(outputs := matrix.outputs[rows >= 0]):
                self._matrices[int(outputs[0])] = replace(
                    matrix,
                    name=name.removesuffix(".weight"),
                    shape=(height, width),
                    outputs=outputs,
                    rows=rows[rows >= 0],
                )
