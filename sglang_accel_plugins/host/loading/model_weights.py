"""The one way into a model of which a plugin holds weights, at start-up and in updates."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from sglang_accel_plugins.checkpoint import Checkpoint
from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers.linear import layer_number
from sglang_accel_plugins.host.loading import encoded, head_loader, origins
from sglang_accel_plugins.host.loading.completeness import Completeness
from sglang_accel_plugins.host.loading.detection import builds_as_fp8
from sglang_accel_plugins.host.loading.fp8_scales import Fp8Scales
from sglang_accel_plugins.host.loading.held_layers import HeldLayers
from sglang_accel_plugins.host.loading.kv_scales import KvScales
from sglang_accel_plugins.host.loading.writes import Writes

Tensors = Iterable[tuple[str, torch.Tensor]]
# Packed weights of other formats. A model's loader skips the names that it does not know.
_PACKED = re.compile(r"\.(_weight_qdata|qweight|weight_packed)$")


class ModelWeights:
    """Takes the place of the model's `load_weights`."""

    def __init__(
        self, model: Any, model_config: Any, active: ActivePlugins, checkpoint: Checkpoint | None
    ) -> None:
        self._model, self._active = model, active
        self.layers = HeldLayers(model, active, as_fp8 := builds_as_fp8(checkpoint))
        self.head = head_loader.offer(model, model_config, active) if active.wants_head else None
        static = checkpoint is not None and checkpoint.algorithm == "FP8"
        self.fp8 = Fp8Scales(model, self.layers.loaders, static) if as_fp8 else None
        has_scales = as_fp8 or (checkpoint.kv_cache if checkpoint else active.reads_checkpoint)
        self.kv_scales = KvScales(model) if has_scales else None
        self._completeness = Completeness(model, model_config)
        self._mtp_layers = getattr(model_config.hf_text_config, "num_nextn_predict_layers", 0) or 0
        self._shapes: dict[str, torch.Size] = {}
        self._destinations: dict[str, str] = {}
        """Which of SGLang's own tensors each of the checkpoint's went into."""
        self.decoded: set[str] = set()
        """The quantized weights that the host has used in 16 bits."""
        self.expects_whole = True
        """At start-up and during an update from disk. Other updates may be partial."""
        self._host_load, model.load_weights = model.load_weights, self._load_weights

    def read(self, files: Sequence[str], tensors: Tensors) -> Tensors:
        """Have the plugin that serves the checkpoint join the tensors of each quantized weight."""
        return encoded.carry(
            self._active.read(files, tensors), self._active.engine.dtype, self.decoded
        )

    def try_update(self, tensors: Tensors, load: Callable[[Tensors], Any] | None = None) -> None:
        """Raise `AccelError` for an update that should not be loaded. Nothing is written."""
        self._load(load or self._host_load, tensors, trial=True)

    def requantize(self, tensors: Tensors) -> None:
        """Load the plugin's layers again. The host's own weights are left as they are."""
        loaders = self.layers.loaders.values()
        # Some loaders end by deleting a layer, and then fail on its tensors or at that last step.
        kept = {name for name, _ in (*self._model.named_parameters(), *self._model.named_buffers())}
        gone = {stored for stored, own in self._destinations.items() if own not in kept}
        tensors = self.kv_scales.collect(tensors) if self.kv_scales else tensors
        usable = ((name, tensor) for name, tensor in tensors if name not in gone)
        for loader in loaders:
            loader.expect_again()
        try:
            self._watch(self._host_load, usable, Writes(self._model, trial=True), trial=True)
        except AccelError:
            if not all(loader.is_whole() for loader in loaders):
                raise
        for loader in loaders:
            loader.check_loaded()

    def _load_weights(self, weights: Tensors, *rest: Any, **keywords: Any) -> Any:
        return self._load(lambda t: self._host_load(t, *rest, **keywords), weights, trial=False)

    def _load(self, load: Callable[[Tensors], Any], tensors: Tensors, trial: bool) -> Any:
        writes, whole = Writes(self._model, trial), self.expects_whole
        if self.kv_scales:
            tensors = self.kv_scales.collect(tensors)
        if self.fp8:  # It needs no files, and so may come from memory or through any loader.
            tensors = self.fp8.collect(self.read((), tensors))
        with contextlib.ExitStack() as stack:
            for loader in self.layers.loaders.values():
                stack.enter_context(loader.loading(trial))
            if self.head:
                stack.enter_context(self.head.loading(trial, whole))
            result = self._watch(load, self._fitting(tensors) if trial else tensors, writes, trial)
            if whole:
                for loader in self.layers.loaders.values():
                    loader.check_loaded()
                self._completeness.check(writes)
                self._destinations = writes.destinations
        if self.head and not trial:
            self.head.follow_tied_weight(writes)
        if self.fp8:
            self.fp8.deliver(writes, whole, trial)
        if self.kv_scales:
            loaders = self.layers.loaders.values()
            held = {name: f"{own.layer.name}.weight" for own in loaders for name in own.arrived}
            self.kv_scales.deliver(writes.destinations | held, whole, trial)
        return result

    def _watch(
        self, load: Callable[[Tensors], Any], tensors: Tensors, writes: Writes, trial: bool
    ) -> Any:
        """Run the model's loader. If it fails, say at which tensor."""
        current: list[str] = []

        def marked() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in tensors:
                origins.mark(name, tensor)
                current[:] = [name]
                if self.expects_whole and not trial:
                    self._shapes[name] = tensor.shape
                yield name, tensor
            current.clear()

        try:
            # A loader may call itself.
            with writes.watching(), seams.replaced(self._model, "load_weights", self._host_load):
                result = load(marked())
                self._completeness.tie_head(writes, self.expects_whole)
        except (AccelError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            place = f" at {current[0]}" if current else ""
            raise AccelError(
                f"SGLang's loader for {type(self._model).__name__} cannot take this checkpoint. "
                f"It failed{place} with {explain(error)}"
            ) from error
        return result

    def _fitting(self, tensors: Tensors) -> Tensors:
        """Refuse another model's tensors, which loaders would cut to size or skip in silence."""
        own = {name.rpartition(".")[2] for name, _ in self._model.named_parameters()}
        last = max(map(layer_number, self._shapes), default=None)
        for name, tensor in tensors:
            if (packed := _PACKED.search(name)) and packed[1] not in own:
                raise AccelError(
                    f"{name} is in a quantized format that this engine was not built for."
                )
            shape = self._shapes.get(name, tensor.shape)
            if shape.numel() != tensor.numel() and not name.endswith("_scale"):
                raise AccelError(
                    f"It does not fit: {name} has the shape {tuple(tensor.shape)}, and the "
                    f"served model's has {tuple(shape)}."
                )
            if last is not None and layer_number(name) > last + self._mtp_layers:
                raise AccelError(f"It does not fit: the served model has no layer for {name}.")
            yield name, tensor
