"""Weights that only a plugin can read, on their way through the host's loader.

To the host the model is a 16-bit one, and each such weight is a tensor that decodes itself when it
is used. So whatever layer the plugin does not serve still gets the right values.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.loading.finite import check_finite
from sglang_accel_plugins.host.loading.loader import Cut, Intake
from sglang_accel_plugins.host.loading.origins import origin_of
from sglang_accel_plugins.layer_types import EncodedWeight, StoredMatrix


class EncodedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    weight: EncodedWeight
    on_decode: Callable[[], object]

    @staticmethod
    def __new__(
        cls: Any, weight: EncodedWeight, dtype: torch.dtype, on_decode: Callable[[], object]
    ) -> Any:
        tensor = cls._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device="cpu")
        tensor.weight, tensor.on_decode = weight, on_decode
        return tensor

    def _decode(self) -> torch.Tensor:
        self.on_decode()
        return self.weight.decode().to("cpu", self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._decode, (args, kwargs or {}))
        return function(*args, **kwargs)


class EncodedIntake(Intake):
    def _check_type(self, name: str, dtype: torch.dtype) -> None:
        if dtype.itemsize < 2 or not dtype.is_floating_point:
            raise AccelError(
                f"The checkpoint holds {name} as bare {dtype}, which is not the format that its "
                "config names."
            )

    def _take(self, matrix: StoredMatrix, loaded: torch.Tensor, cut: Cut) -> None:
        shared = {id(kept): kept for kept in (self.module, self.host_loader)}
        (copy.deepcopy(self, shared) if self._is_trial else self)._store(matrix, loaded, cut)

    def _store(self, matrix: StoredMatrix, loaded: torch.Tensor, cut: Cut) -> None:
        runs = matrix.runs()
        if isinstance(loaded, EncodedTensor) and not any(s in self._unquantized for s, _ in runs):
            self._implementation.load_encoded(matrix, loaded.weight)
            self.is_quantized |= bool(runs)  # A rank may hold nothing but padding.
        else:
            values = cut(self._layer.dtype)
            check_finite(matrix.name, values, origin_of(loaded))
            for start, stop in runs:
                self._take_plain(matrix, start, values[start:stop])
        if self.serving or not self._missing.any():
            self._implementation.complete()

    def _take_plain(self, matrix: StoredMatrix, start: int, values: torch.Tensor) -> None:
        """In an update, the plugin quantizes what was quantized before."""
        if not self.serving or len(self._unquantized.get(start, ())) == len(values):
            self._keep_unquantized(start, values)
        elif any(start <= other < start + len(values) for other in self._unquantized):
            raise AccelError(f"Only some of {matrix.name} is quantized. Update it shard by shard.")
        else:
            self._implementation.load(start, values)
