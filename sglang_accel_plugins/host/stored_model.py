"""The loading of a model whose checkpoint a plugin serves."""

from typing import Any

import torch

from sglang_accel_plugins.activation import Activation
from sglang_accel_plugins.host import fusion, layers, seams
from sglang_accel_plugins.host.intake import Intake, refuse_quantized
from sglang_accel_plugins.host.kv_scales import KvScales
from sglang_accel_plugins.host.method import PluginMethod
from sglang_accel_plugins.host.stored import StoredMethod

_UNQUANTIZED = "16-bit in the checkpoint"


class StoredModel:
    """Made once the model is built, since some models give a layer a loader of their own."""

    def __init__(self, model: torch.nn.Module, activation: Activation, kv_cache: bool) -> None:
        self._model, self._activation = model, activation
        self._intakes: list[tuple[Any, Intake]] = []
        attention = {n: m for n, m in model.named_modules() if isinstance(m, seams.ATTENTION.get())}
        self.kv_scales = KvScales(
            attention if kv_cache else {}, lambda: seams.KV_METHOD.get()(None)
        )
        for name, module in model.named_modules():
            self._prepare(name, module)

    def _prepare(self, name: str, module: Any) -> None:
        method = getattr(module, "quant_method", None)
        if isinstance(method, StoredMethod) and module.weight is not method.placeholder:
            module.quant_method = seams.PLAIN_METHOD.get()()  # A head that shares the embedding.
            self._activation.leave_stored(_UNQUANTIZED)
        elif isinstance(method, StoredMethod):
            layer = method.describe(name)
            method.implementation = self._activation.new_stored(layer)
            intake = Intake(module, layer, method.implementation, method.unquantized)
            if layers.ignores_own_keys_and_values(self._model, name):
                intake.do_without(layer.shards[0])
            self._intakes.append((module, intake))
        elif isinstance(method, seams.PLAIN_METHOD.get() | PluginMethod):
            if not isinstance(method, PluginMethod):
                refuse_quantized(name, module.weight)
            self._activation.leave_stored(_UNQUANTIZED)
        elif method is not None and (kind := layers.kind_to_leave_quantized(module, name)):
            self._activation.leave_stored(f"{kind} are left to SGLang")

    def finish(self, dummy: bool, resolved: Any) -> dict[str, int]:
        """Returns what was fused, for the report."""
        self.kv_scales.check_loaded()
        for module, intake in self._intakes:
            method = module.quant_method
            if dummy:
                method.implementation.fill_at_random()
            else:
                intake.check_loaded()
            if dummy or intake.is_quantized:
                intake.serving = True
                self._activation.keep_stored(method.implementation)
                if method.unquantized:
                    method.implementation.note = "some shards in 16 bits"
                    method.implementation.stored_bytes += sum(
                        shard.nbytes for shard in method.unquantized.values()
                    )
            else:
                intake.remove_scales()
                method.hand_back(module, intake.host_loader)
                refuse_quantized(method.name, module.weight)
                self._activation.leave_stored(_UNQUANTIZED)
        self._intakes.clear()
        return fusion.fuse(self._model, resolved)
