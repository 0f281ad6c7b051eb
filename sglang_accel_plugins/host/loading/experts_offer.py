"""Offer each layer of experts to the plugins, at the moment when the host would allocate it."""

import functools
import logging
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import safetensors

from sglang_accel_plugins.core.active_plugins import WITH_WEIGHTS, ActivePlugins
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import experts
from sglang_accel_plugins.host.layers.experts_method import ExpertsMethod
from sglang_accel_plugins.host.layers.linear import layer_number
from sglang_accel_plugins.layer_types import EncodedWeight

logger = logging.getLogger(__name__)

_MATRIX = re.compile(r"\.(shared_)?experts?\.(?!.*bias)")


class ExpertsOffer:
    def __init__(self, active: ActivePlugins, runner: Any, is_encoded: bool) -> None:
        self._active, self._runner, self._is_encoded = active, runner, is_encoded
        self._warned: set[str] = set()

    def take(self, module: Any, given: dict[str, Any]) -> bool:
        """Whether a plugin now has the layer. `given` are the keywords of `create_weights`."""
        has_bias, loader = given.get("with_bias", False), given.get("weight_loader")
        is_fp8 = getattr(module, "_accel_needs_plugin", False)
        if obstacle := experts.obstacle(module, has_bias, loader == module.weight_loader_fused):
            if is_fp8:
                raise AccelError(f"The FP8 experts of this checkpoint cannot run with {obstacle}.")
            return self._withhold(f"MoE experts stay 16-bit with {obstacle}")
        layer = experts.describe(module, given["moe_intermediate_size"], has_bias)
        if is_fp8 or (self._is_encoded and self._runner.load_config.load_format == "dummy"):
            layer = replace(layer, stored=())
        elif self._is_encoded and not self._active.serves_stored_experts:
            self._active.leave_stored("MoE experts stay 16-bit")
        elif self._is_encoded:
            stored = self._matrices_of(module)
            if stored and all(isinstance(matrix, EncodedWeight) for matrix in stored):
                layer = replace(layer, stored=stored)
            else:
                self._active.leave_stored("MoE experts that the checkpoint has in 16 bits")
        if implementation := self._active.offer(layer):
            del module.quant_method  # The host's is a submodule.
            layer = replace(layer, stored=layer.stored and ())  # They would keep the files mapped.
            module.quant_method = ExpertsMethod(layer, implementation)
            module.quant_method.create_weights(module, loader)
        elif is_fp8:
            raise AccelError(
                f"This tensor-parallel size leaves {layer.name} {layer.intermediate} columns, "
                "which cuts through its blocks of scales. Use fewer ranks, or --ep-size."
            )
        return implementation is not None

    def _withhold(self, reason: str) -> bool:
        if reason not in self._warned:
            self._warned.add(reason)
            logger.warning("%s.", reason)
        self._active.withhold(reason, *WITH_WEIGHTS)
        if self._is_encoded:
            self._active.leave_stored(reason)
        return False

    def _matrices_of(self, module: Any) -> tuple[Any, ...]:
        shared = module.num_fused_shared_experts > 0
        return (
            *self._matrices[module.layer_id, False],
            *self._matrices[module.layer_id, True] * shared,
        )

    @functools.cached_property
    def _matrices(self) -> dict[tuple[int, bool], list[Any]]:
        """By layer, and by whether they are of shared experts. The files are mapped, not read.

        Configs do not say whether experts are quantized, and the host fixes a layer's kind of
        routing before any weight comes.
        """
        config, loader = self._runner.model_config, seams.DEFAULT_LOADER.get()
        _, files, _ = loader(self._runner.load_config)._prepare_weights(
            config.model_path, config.revision, True
        )

        def tensors() -> Any:
            for file in files:
                with safetensors.safe_open(file, "pt") as opened:
                    for name in filter(_MATRIX.search, opened.keys()):
                        yield name, opened.get_tensor(name)

        found = defaultdict(list)
        for name, matrix in self._active.read(files, tensors()):
            if len(matrix.shape) > 1 and not name.startswith("mtp"):
                found[layer_number(name), ".shared_" in name].append(matrix)
        return found
