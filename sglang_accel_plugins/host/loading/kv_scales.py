"""The scales of an FP8 KV cache. Each goes to the attention beside the weights of its layer."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers.linear import parent_of

logger = logging.getLogger(__name__)

# The last word of a checkpoint's name, and the scales that it is for.
_KINDS = {"k_scale": "k", "v_scale": "v", "kv_scale": "kv"}
_HEADROOM = (1 / 64, 2)
"""How far an update's scale may be from the one in use, before values lose digits or overflow."""

Scales = dict[tuple[str, str], float]  # By the attention's name, and "k" or "v".


class KvScales:
    def __init__(self, model: torch.nn.Module) -> None:
        self._layers: dict[str, Any] = {
            name: module
            for name, module in model.named_modules()
            # Latent attention has a second one for prefills, to which SGLang gives no scales.
            if isinstance(module, seams.ATTENTION.get()) and not name.endswith(".attn_mha")
        }
        self._is_latent = any(name.endswith(".attn_mqa") for name in self._layers)
        # Qwen3 and other models build their attention without a place for scales.
        self._added = [layer for layer in self._layers.values() if layer.k_scale is None]
        for layer in self._added:
            layer.quant_method = seams.KV_METHOD.get()(None)
            layer.quant_method.create_weights(layer)
        # Some Gemma layers read an earlier layer's cache, so they need that one's scales.
        firsts = {layer.layer_id: name for name, layer in reversed(self._layers.items())}
        self._writers = {
            name: firsts[layer.layer_id]
            if getattr(model.get_submodule(parent_of(name)), "is_kv_shared_layer", False)
            else name
            for name, layer in self._layers.items()
        }
        self._scales: Scales = {}
        self._arrived: dict[str, torch.Tensor] = {}
        self._destinations: dict[str, str] = {}
        self._applies: bool | None = None
        """None until the cache's type is known."""

    def collect(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Keep the scales from the model's loader, which may drop them or fail on them."""
        self._arrived = {}
        for name, tensor in tensors:
            if name.rpartition(".")[2] in _KINDS:
                self._arrived[name] = tensor.to("cpu", copy=True)
            else:
                yield name, tensor

    def deliver(self, destinations: Mapping[str, str], whole: bool, trial: bool) -> None:
        """`destinations` has the model's name for each of the checkpoint's weights that it took."""
        self._destinations |= destinations
        scales = self._read(self._arrived, self._destinations)
        # None at all is right: ModelOpt's plain cast to FP8 stores none, and means 1.
        for writer in self._writers.values() if whole and scales else ():
            for kind in "kv":
                if (writer, kind) not in scales:
                    name = f"{parent_of(writer)}.{kind}_proj.{kind}_scale"
                    raise AccelError(f"The checkpoint has other KV-cache scales, but no {name}.")
        if self._applies is None and not trial:
            self._scales = scales
        elif self._applies and trial:
            self._check_are_near(dict.fromkeys(self._scales, 1.0) | scales if whole else scales)
        if not trial:
            self._write()  # Also what is unchanged, since releasing the weights' memory loses it.

    def fit_to(self, cache_dtype: torch.dtype) -> int:
        """Keep the scales only for an FP8 cache. Returns how many are in use.

        The host does not divide by them as it writes to a 16-bit cache, but some of its
        attention backends still multiply by them. The same holds for the cache of latent
        attention. That holds one normalized vector, which FP8 takes as it is, and not the keys and
        values that ModelOpt measured.
        """
        self._applies = cache_dtype.itemsize == 1 and not self._is_latent
        if not self._applies:
            self._scales = {}
        elif self._layers and not self._scales:
            logger.warning("No KV-cache scales were loaded, so the FP8 cache uses scales of 1.")
        for layer in () if self._scales else self._added:
            layer.quant_method = layer.k_scale = layer.v_scale = None
            layer.k_scale_float = layer.v_scale_float = None
        self._write()
        return len(self._scales)

    def _read(self, tensors: Mapping[str, torch.Tensor], destinations: Mapping[str, str]) -> Scales:
        """Scales beside weights that the model ignores, as on another pipeline stage, are too."""
        beneath = defaultdict(list)
        for writer in set(self._writers.values()):
            beneath[parent_of(writer)].append(writer)
            beneath[parent_of(parent_of(writer))].append(writer)
        beside = {
            parent_of(parent_of(source)): writers[0]
            for source, destination in destinations.items()
            if len(writers := beneath[parent_of(parent_of(destination))]) == 1
        }
        scales = {}
        for name in tensors:
            if owner := beside.get(parent_of(name)) or beside.get(parent_of(parent_of(name))):
                for kind in _KINDS[name.rpartition(".")[2]]:
                    scales[owner, kind] = _checked(name, tensors[name])
        return scales

    def _check_are_near(self, scales: Scales) -> None:
        """Captured CUDA graphs hold the scales as numbers, so those of start-up stay in use."""
        for (writer, kind), scale in scales.items():
            used = self._scales.get((writer, kind), 1.0)
            if not _HEADROOM[0] <= scale / used <= _HEADROOM[1]:
                raise AccelError(
                    f"The update has a {kind}_scale of {scale:.3g} for {parent_of(writer)}, where "
                    f"the FP8 cache keeps {used:.3g}. Start an engine on the new checkpoint."
                )

    def _write(self) -> None:
        for name, layer in self._layers.items():
            for kind in "kv" if layer.k_scale is not None else "":
                scale = self._scales.get((self._writers[name], kind), 1.0)
                getattr(layer, f"{kind}_scale").data.fill_(scale)
                setattr(layer, f"{kind}_scale_float", scale)


def _checked(name: str, scale: torch.Tensor) -> float:
    if scale.numel() != 1 or not 0 < float(scale) < math.inf:
        found = float(scale) if scale.numel() == 1 else f"of shape {tuple(scale.shape)}"
        raise AccelError(f"{name} is {found}, but has to be one finite number above zero.")
    return float(scale)
