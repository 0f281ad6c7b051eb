"""The loading of a model whose checkpoint a plugin serves."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import fusion, linear
from sglang_accel_plugins.host.layers.method import PluginMethod
from sglang_accel_plugins.host.layers.stored import StoredMethod
from sglang_accel_plugins.host.loading.encoded import EncodedIntake, EncodedTensor
from sglang_accel_plugins.host.loading.fp8_intake import Fp8Intake
from sglang_accel_plugins.host.loading.fp8_scales import Fp8Scales
from sglang_accel_plugins.host.loading.loader import Intake
from sglang_accel_plugins.host.loading.model_weights import Tensors
from sglang_accel_plugins.layer_types import EncodedWeight

logger = logging.getLogger(__name__)

_UNQUANTIZED = "16-bit in the checkpoint"


class StoredModel(ABC):
    """Made once the model is built, since some models give a layer a loader of their own."""

    intake: type[Intake]
    scales: Fp8Scales | None = None

    def __init__(self, model: torch.nn.Module, active: ActivePlugins) -> None:
        self._model, self._active = model, active
        self.intakes: list[Any] = []
        for name, module in model.named_modules():
            self._prepare(name, module)

    @abstractmethod
    def _leave(self, name: str, module: Any) -> None:
        """For each module that does not have our method."""

    @abstractmethod
    def finish(self, dummy: bool, resolved: Any) -> dict[str, int]:
        """Returns keys for the report."""

    def _prepare(self, name: str, module: Any) -> None:
        method = getattr(module, "quant_method", None)
        if not isinstance(method, StoredMethod):
            self._leave(name, module)
        elif module.weight is not method.placeholder:
            module.quant_method = seams.PLAIN_METHOD.get()()  # A head that shares the embedding.
            self._active.leave_stored(_UNQUANTIZED)
        else:
            layer = method.describe(name)
            method.implementation = self._active.new_stored(layer)
            intake = self.intake(module, layer, method.implementation, method.unquantized)
            if linear.ignores_own_keys_and_values(self._model, name):
                intake.do_without(layer.shards[0])
            self.intakes.append(intake)

    def _settle_layers(self, dummy: bool, why_not: str) -> None:
        for intake in list(self.intakes):
            module, method = intake.module, intake.module.quant_method
            if dummy:
                method.implementation.fill_at_random()
            if method.implementation.stored_bytes if dummy else intake.is_quantized:
                intake.serving = True
                self._active.keep_stored(method.implementation)
                if method.unquantized:
                    method.implementation.note = "some shards in 16 bits"
                    plain = sum(shard.nbytes for shard in method.unquantized.values())
                    method.implementation.stored_bytes += plain
                    method.implementation.bytes_in_dtype += plain
            else:
                intake.remove_scales()
                method.hand_back(module, intake.host_loader)
                self.intakes.remove(intake)
                self._active.leave_stored(why_not)


class Fp8Model(StoredModel):
    """The host has built it as plain ModelOpt FP8."""

    intake = Fp8Intake

    def __init__(self, model: torch.nn.Module, active: ActivePlugins) -> None:
        super().__init__(model, active)
        self.scales = Fp8Scales(model, self.intakes)

    def _leave(self, name: str, module: Any) -> None:
        method = getattr(module, "quant_method", None)
        if isinstance(method, seams.PLAIN_METHOD.get() | PluginMethod):
            self._active.leave_stored(_UNQUANTIZED)
        elif method is not None and (kind := linear.kind_to_leave_quantized(module, name)):
            self._active.leave_stored(f"{kind} are left to SGLang")

    def finish(self, dummy: bool, resolved: Any) -> dict[str, int]:
        self._settle_layers(dummy, _UNQUANTIZED)
        return fusion.fuse(self._model, resolved)


class EncodedModel(StoredModel):
    """The host has built it as a 16-bit model."""

    intake = EncodedIntake

    def __init__(self, model: torch.nn.Module, active: ActivePlugins) -> None:
        super().__init__(model, active)
        self._decoded: set[str] = set()
        for reason in linear.other_weights(model):
            active.leave_stored(reason)

    def _leave(self, name: str, module: Any) -> None:
        if isinstance(module, seams.LINEAR.get()):
            self._active.leave_stored(linear.reason_to_withhold(module, name) or _UNQUANTIZED)

    def read(self, files: Sequence[str], tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        dtype = self._active.engine.dtype
        for name, value in self._active.regroup(files, tensors):
            if isinstance(value, EncodedWeight):
                value = EncodedTensor(value, dtype, functools.partial(self._decoded.add, name))
            yield name, value

    def finish(self, dummy: bool, resolved: Any) -> dict[str, int]:
        self._settle_layers(dummy, "came in 16 bits")
        if self._decoded:
            logger.warning(
                "%d quantized weights, such as %s, are decoded to 16 bits: SGLang uses them in a "
                "way that the %s plugin cannot take over.",
                len(self._decoded),
                min(self._decoded),
                self._active.serves_checkpoint,
            )
        return {"decoded": len(self._decoded)}
