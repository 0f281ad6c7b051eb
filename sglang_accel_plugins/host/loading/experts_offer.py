"""Offer each layer of experts to the plugins, at the moment when the host would allocate it."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import safetensors
import torch

from sglang_accel_plugins.checkpoint import Checkpoint
from sglang_accel_plugins.core.active_plugins import WITH_WEIGHTS, ActivePlugins
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import experts
from sglang_accel_plugins.host.layers.experts_method import ExpertsMethod
from sglang_accel_plugins.host.layers.linear import layer_number
from sglang_accel_plugins.layer_types import EncodedWeight

logger = logging.getLogger(__name__)

_MATRIX = re.compile(r"\.experts\.(?!.*bias)")


class ExpertsOffer:
    def __init__(self, active: ActivePlugins, runner: Any, encoded: Checkpoint | None) -> None:
        """`encoded` is the checkpoint, if it is quantized though the host builds a 16-bit model."""
        self._active, self._runner, self._is_encoded = active, runner, encoded is not None
        self._is_dummy = active.engine.is_dummy
        self._is_strict = bool(encoded and encoded.opt_in) and not self._is_dummy
        """Whether to refuse what would be decoded to 16 bits. The host keeps those quantized."""
        self._warned: set[str] = set()

    def take(self, module: Any, given: dict[str, Any]) -> bool:
        """Whether a plugin now has the layer. `given` are the keywords of `create_weights`."""
        has_bias, loader = given.get("with_bias", False), given.get("weight_loader")
        is_fp8 = getattr(module, "_accel_needs_plugin", False)
        if obstacle := experts.obstacle(module, has_bias, loader == module.weight_loader_fused):
            if is_fp8:
                raise AccelError(f"The FP8 experts of this checkpoint cannot run with {obstacle}.")
            if obstacle != experts.LORA:
                self._refuse_decoding(module, f"cannot run with {obstacle}")
            return self._withhold(f"MoE experts stay 16-bit with {obstacle}")
        layer = experts.describe(module, given["moe_intermediate_size"], has_bias)
        if is_fp8 or (self._is_encoded and self._is_dummy):
            layer = replace(layer, stored=())
        elif self._is_encoded and not self._active.serves_stored_experts:
            self._active.leave_stored("MoE experts stay 16-bit")
        elif self._is_encoded:
            stored = tuple(self._matrices[module.layer_id])
            if stored and all(isinstance(matrix, EncodedWeight) for matrix in stored):
                layer = replace(layer, stored=stored)
            else:
                self._refuse_decoding(module, "have 16-bit ones among them")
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
        else:
            self._refuse_decoding(module, f"cannot be cut to {layer.intermediate} columns a rank")
        return implementation is not None

    def _refuse_decoding(self, module: Any, cause: str) -> None:
        stored = self._matrices[module.layer_id] if self._is_strict else ()
        if any(isinstance(matrix, EncodedWeight) for matrix in stored):
            plugin = self._active.serves_checkpoint
            raise AccelError(
                f"For the {plugin} plugin, the quantized experts of layer {module.layer_id} "
                f"{cause}. Serve without --plugin {plugin}."
            )

    def _withhold(self, reason: str) -> bool:
        if reason not in self._warned:
            self._warned.add(reason)
            logger.warning("%s.", reason)
        self._active.withhold(reason, *WITH_WEIGHTS)
        if self._is_encoded:
            self._active.leave_stored(reason)
        return False

    @functools.cached_property
    def _matrices(self) -> dict[int, list[Any]]:
        """Those of the routed experts, by layer. The files are mapped, not read.

        Configs do not say whether experts are quantized, and the host fixes a layer's kind of
        routing before any weight comes.
        """
        config, loader = self._runner.model_config, seams.DEFAULT_LOADER.get()
        _, files, _ = loader(self._runner.load_config)._prepare_weights(
            config.model_path, config.revision, True
        )

        found, tensors = defaultdict(list), (each for file in files for each in _of_experts(file))
        for name, matrix in self._active.read(files, tensors):
            if len(matrix.shape) > 1 and not name.startswith("mtp"):
                found[layer_number(name)].append(matrix)
        return found


def _of_experts(file: str) -> Iterator[tuple[str, torch.Tensor]]:
    if file.endswith(".safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            for name in filter(_MATRIX.search, opened.keys()):
                yield name, opened.get_tensor(name)
    else:
        pickled = torch.load(file, "cpu", weights_only=True, mmap=True)
        yield from ((name, pickled[name]) for name in filter(_MATRIX.search, pickled))
