"""The layers that plugins hold in one model, from when it is built until it serves."""

from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from sglang_accel_plugins.core.active_plugins import WITH_WEIGHTS, ActivePlugins
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import linear
from sglang_accel_plugins.host.layers.experts_method import ExpertsMethod
from sglang_accel_plugins.host.layers.method import PluginMethod
from sglang_accel_plugins.host.loading.experts_loader import ExpertsLoader
from sglang_accel_plugins.host.loading.loader import WeightLoader
from sglang_accel_plugins.layer_types import LinearLayer, StoredLinear

_UNQUANTIZED = "16-bit in the checkpoint"


class HeldLayers:
    """Made once the model is built, since some models give a layer a loader of their own."""

    def __init__(self, model: torch.nn.Module, active: ActivePlugins, as_fp8: bool) -> None:
        self._model, self._active, self._as_fp8 = model, active, as_fp8
        self.loaders: dict[Any, Any] = {}
        """A `WeightLoader` or an `ExpertsLoader`, by module."""
        for name, module in model.named_modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, PluginMethod):
                self._attach(name, module, method)
            elif isinstance(method, ExpertsMethod):
                parts = (module, replace(method.described, name=name), method.implementation)
                self.loaders[module] = ExpertsLoader(*parts, lambda: self._progress.update())
            elif active.serves_checkpoint and (reason := self._why_left(name, module, method)):
                active.leave_stored(reason)
        # Some models build their layers twice, and drop the first.
        active.keep_holders([module.quant_method.implementation for module in self.loaders])
        for reason in linear.other_weights(model, active.wants_head):
            active.withhold(reason, LinearLayer)
            if active.serves_checkpoint and not as_fp8:
                active.leave_stored(reason)
        active.check_each_took_some(*WITH_WEIGHTS)
        is_silent = seams.PARALLEL.get()().tp_rank != 0
        self._progress = tqdm(desc="Converting layers", total=len(self.loaders), disable=is_silent)

    def _why_left(self, name: str, module: Any, method: Any) -> str | None:
        """Why the plugin that serves the checkpoint does not get a module, if that counts."""
        if self._active.wants_head and isinstance(module, seams.HEAD.get()):
            return None  # It is counted when it is offered.
        if not self._as_fp8:
            is_linear = isinstance(module, seams.LINEAR.get())
            return linear.reason_to_withhold(module, name) or _UNQUANTIZED if is_linear else None
        if isinstance(method, seams.PLAIN_METHOD.get() | seams.PLAIN_EXPERTS.get()):
            return _UNQUANTIZED
        kind = method and linear.kind_to_leave_quantized(module, name)
        return f"{kind} are left to SGLang" if kind else None

    def _attach(self, name: str, module: Any, method: PluginMethod) -> None:
        layer, active = replace(method.described, name=name), self._active
        if not hasattr(method, "implementation"):
            if module.weight is not method.placeholder:  # A head that shares the embedding.
                module.quant_method = seams.PLAIN_METHOD.get()()
                return None if active.wants_head else active.leave_stored(_UNQUANTIZED)
            method.implementation = active.new_stored(layer)
        else:
            if active.serves_checkpoint:
                active.leave_stored(_UNQUANTIZED)
            if reason := linear.reason_by_name(module, name):  # Some are built without a name.
                method.hand_back(module)
                return active.withhold(reason, LinearLayer)
        ranks = seams.PARALLEL.get()().tp_size
        parts = (module.weight, layer, method.implementation, method.unquantized)
        self.loaders[module] = WeightLoader(*parts, lambda: self._progress.update(), ranks)
        if linear.ignores_own_keys_and_values(self._model, name):
            self.loaders[module].use_only(layer.shards[0])

    def settle(self, dummy: bool) -> None:
        """After loading. A checkpoint's layer that got no quantized shard goes back to the host."""
        for module, loader in list(self.loaders.items()):
            if dummy:
                loader.fill_at_random()
            loader.is_serving, method = True, module.quant_method
            if not isinstance(stored := method.implementation, StoredLinear):
                continue
            if not loader.got_codes:
                module.weight.weight_loader = self.loaders.pop(module).host_loader
                for name, _ in list(module.named_parameters(recurse=False)):
                    if name.endswith("_scale"):
                        delattr(module, name)
                method.hand_back(module)
                module.quant_method.process_weights_after_loading(module)
                self._active.leave_stored(_UNQUANTIZED if self._as_fp8 else "came in 16 bits")
                continue
            self._active.keep_stored(stored)
            if plain := sum(shard.nbytes for shard in method.unquantized.values()):
                stored.note = "some shards in 16 bits"
                stored.stored_bytes += plain
                stored.bytes_in_dtype += plain
        self._progress.close()
