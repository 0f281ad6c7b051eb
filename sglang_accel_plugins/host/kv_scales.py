"""The scales of an FP8 KV cache: the host loads them, and takes a bad or missing one for 1."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError

logger = logging.getLogger(__name__)

_NAMES = ("k_scale", "v_scale")


class KvScales:
    """Becomes the `weight_loader` of each attention layer's two scales."""

    def __init__(self, layers: Mapping[str, Any], new_method: Callable[[], Any]) -> None:
        self._layers = {name.removesuffix(".attn"): layer for name, layer in layers.items()}
        # Qwen3 and other models build their attention without a place for scales.
        self._added = [layer for layer in layers.values() if layer.k_scale is None]
        for layer in self._added:
            layer.quant_method = new_method()
            layer.quant_method.create_weights(layer)
        self._labels = []
        self._loaded: set[str] = set()
        self._applies = True
        for parent, layer in self._layers.items():
            for name in _NAMES:
                self._labels.append(label := f"{parent}.{name[0]}_proj.{name}")
                vars(getattr(layer, name))["weight_loader"] = functools.partial(self._load, label)

    def _load(self, label: str, parameter: Any, loaded: torch.Tensor, *_: Any) -> None:
        if loaded.numel() != 1 or not 0 < float(loaded) < math.inf:
            found = float(loaded) if loaded.numel() == 1 else f"of shape {tuple(loaded.shape)}"
            raise AccelError(f"{label} is {found}, but has to be one finite number above zero.")
        self._loaded.add(label)
        # Written either way, since releasing the weights' memory loses the ones too.
        parameter.data.fill_(float(loaded) if self._applies else 1)

    def check_loaded(self) -> None:
        """None at all is right: ModelOpt's plain cast to FP8 stores none, and means 1."""
        if self._loaded and (missing := [n for n in self._labels if n not in self._loaded]):
            raise AccelError(f"The checkpoint has other KV-cache scales, but no {missing[0]}.")

    def fit_to(self, cache_dtype: torch.dtype) -> int:
        """Keep the scales only for an FP8 cache. Returns how many are in use.

        The host does not divide by them as it writes to a 16-bit cache, but some of its
        attention backends still multiply by them.
        """
        self._applies = cache_dtype.itemsize == 1
        if self._applies and self._loaded:
            return len(self._loaded)
        if self._applies and self._layers:
            logger.warning("No KV-cache scales were loaded, so the FP8 cache uses scales of 1.")
        for layer in self._layers.values():
            if layer in self._added:
                layer.quant_method = layer.k_scale = layer.v_scale = None
            else:
                layer.k_scale.data.fill_(1)
                layer.v_scale.data.fill_(1)
            layer.k_scale_float = layer.v_scale_float = None if layer in self._added else 1.0
        return 0
