"""In each rank: offer the model's layers to the plugins while the host builds and loads it."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

from sglang_accel_plugins.core import manager
from sglang_accel_plugins.core.active_plugins import WITH_WEIGHTS, ActivePlugins
from sglang_accel_plugins.core.report import Count, Report, add_shares, describe
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import flags, memory, preflight, seams
from sglang_accel_plugins.host.calibration import plan
from sglang_accel_plugins.host.layers import fusion, linear, norm_act
from sglang_accel_plugins.host.layers.method import PluginMethod
from sglang_accel_plugins.host.loading import detection
from sglang_accel_plugins.host.loading.calibration import Calibration
from sglang_accel_plugins.host.loading.experts_offer import ExpertsOffer
from sglang_accel_plugins.host.loading.model_weights import ModelWeights
from sglang_accel_plugins.host.overlap import decoder
from sglang_accel_plugins.layer_types import LinearLayer
from sglang_accel_plugins.overlap_types import ParallelModel
from sglang_accel_plugins.settings import Settings

logger = logging.getLogger(__name__)


def install() -> None:
    seams.LOAD_MODEL.wrap(_load_model)
    seams.BUILD_MODEL.wrap(_build_model)
    seams.NEW_LINEAR.wrap(_new_linear)
    seams.CREATE_EXPERTS.wrap(_create_experts)
    seams.FIND_WEIGHTS.wrap(_find_weights)
    seams.READ_WEIGHTS.wrap(_read_weights)
    seams.SIZE_KV_CACHE.wrap(_size_kv_cache)
    seams.WORKER_READY.wrap(get_ready)


class Load:
    """The loading of this rank's model."""

    under_way: "Load | None" = None
    finished: "Load | None" = None

    def __init__(self, active: ActivePlugins, settings: Settings, runner: Any) -> None:
        self.active, self._runner, self._source = active, runner, settings.source
        self._checkpoint = settings.checkpoint if active.serves_checkpoint else None
        self._as_fp8 = detection.builds_as_fp8(self._checkpoint)
        self.is_encoded = self._checkpoint is not None and not self._as_fp8
        """Whether the checkpoint is quantized, though the host builds a 16-bit model."""
        self.is_read = self.is_encoded or self._source is not None
        """Whether its files pass through a plugin."""
        self.experts: ExpertsOffer | None = None
        """While the model is being built."""
        if self._checkpoint or active.replaces(*WITH_WEIGHTS):
            self.experts = ExpertsOffer(
                active, runner, self._checkpoint if self.is_encoded else None
            )
        self.report: Report = {}
        self.memory: dict[str, Any] = {}
        self.weights: ModelWeights | None = None
        """If a plugin holds some."""
        self.calibration: Calibration | None = None
        self.overlapped: decoder.OverlappedDecoder | None = None

    def quantization_to_build(self, model_config: Any) -> str | None:
        """For ModelOpt, the host would swap Mixtral for a class whose experts no plugin gets."""
        needs_plugin = self._as_fp8 and self._checkpoint and self._checkpoint.needs_plugin
        is_mixtral = model_config.hf_config.architectures == ["MixtralForCausalLM"]
        return "fp8" if needs_plugin and is_mixtral else model_config.quantization

    def after_build(self, model: torch.nn.Module) -> None:
        if plugin := self.active.replaces(ParallelModel):
            self.overlapped = decoder.OverlappedDecoder(plugin, model)
        if self.experts:
            self.experts = None
            config = self._runner.model_config
            self.weights = ModelWeights(model, config, self.active, self._checkpoint)
            if planned := plan.of(self._runner.server_args):
                self.calibration = Calibration(self._runner, planned, self.weights, self.active)
        if self.active.replaces(*norm_act.KINDS):
            norm_act.check_has_some(model, self.active)

    def finish(self) -> None:
        runner = self._runner
        resolved = seams.RESOLVED_ARGS.get()(runner.server_args)
        if self.weights:
            self.weights.layers.settle(dummy := runner.load_config.load_format == "dummy")
            if dummy and self.weights.head:
                self.weights.head.fill_at_random()
            self.weights.expects_whole = False
            if self._checkpoint:
                self.active.close_stored(self._count_decoded(self.weights.decoded))
            if self._may_fuse(resolved):
                fusion.fuse(runner.model, resolved)
        if self.active.replaces(*norm_act.KINDS):
            norm_act.hand_over(runner.model, self.active)
            if not self._checkpoint:  # Its layers may have fused all that a pipeline stage has.
                self.active.check_each_took_some(*norm_act.KINDS)
        if self.overlapped and any(
            getattr(each, "mixes_rows", False) for each in self.active.holders
        ):
            raise AccelError(
                f"The {self.overlapped.plugin} plugin multiplies a batch in chunks, but these "
                "layers have one scale for the whole batch. Use a scheme with one for each row."
            )
        self.active.warm_up()
        if self.overlapped:
            self.overlapped.hand_over(self.active)
        self.memory = memory.measure(runner, self.active.holders)
        self.report = add_shares(self.active.report(), self.memory["weight_bytes"])
        if self._source and (name := self.active.reads_checkpoint):
            self.report[name]["source"] = self._source.method
        if self.active.holders:  # The host looks for this before it saves or sends weights.
            runner.model._weight_export_error = (
                "A plugin holds this model's weights, so SGLang cannot save or send them. "
                "Use an engine that has no plugin on."
            )

    def _count_decoded(self, decoded: set[str]) -> dict[str, int]:
        if decoded:
            logger.warning(
                "%d quantized weights, such as %s, are decoded to 16 bits: SGLang uses them in a "
                "way that the %s plugin cannot take over.",
                len(decoded),
                min(decoded),
                self.active.serves_checkpoint,
            )
        return {"decoded": Count(len(decoded))} if self.is_encoded else {}

    def _may_fuse(self, resolved: Any) -> bool:
        """Not if another plugin wants norms or activations, or if LoRA or overlap reads them.

        An FP8 model always fuses, since those plugins can take its static FP8.
        """
        return self._as_fp8 or not (
            self.active.replaces(*norm_act.KINDS, ParallelModel)
            or resolved.enable_lora
            or resolved.lora_paths
        )

    def settle_kv_cache(self, dtype: torch.dtype) -> None:
        if self.weights and self.weights.kv_scales and (name := self.active.reads_checkpoint):
            in_use = self.weights.kv_scales.fit_to(dtype)
            if in_use or self._as_fp8:
                self.report[name]["kv_cache"] = str(dtype).removeprefix("torch.")
                self.report[name]["kv_scales"] = Count(in_use)

    def calibrate_and_report(self) -> None:
        if calibration := self.calibration:
            if calibration.outcome is None:
                calibration.run()
            self.report[calibration.plugin]["calibration"] = calibration.outcome
        for line in describe(self.report):
            logger.info(line)


def _load_model(original: Callable[[Any], None], runner: Any) -> None:
    settings = flags.settings_of(runner.server_args)
    if runner.is_draft_worker:
        if Load.finished:
            for entry in Load.finished.report.values():
                entry["left_alone"]["the draft model stays as it is"] = 1
        return original(runner)
    engine = preflight.engine_info(runner.server_args, runner.model_config)
    plugins = manager.installed().select(settings)
    for plugin in plugins:
        plugin.check(settings, engine)  # Again, for this rank's own GPU.
    active = ActivePlugins(plugins, settings, engine)
    load = Load.under_way = Load(active, settings, runner)
    if load.active.replaces(ParallelModel):
        decoder.prepare()
    try:
        original(runner)
    finally:
        Load.under_way = None
    load.finish()
    Load.finished = load


def get_ready(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """`original` loads the model, makes its KV cache and captures its CUDA graphs."""
    result = original(*arguments, **keywords)
    if Load.finished:
        Load.finished.calibrate_and_report()
    return result


def _build_model(
    original: Callable[..., Any], model_config: Any, *arguments: Any, **keywords: Any
) -> Any:
    if not (load := Load.under_way):
        return original(model_config, *arguments, **keywords)
    with seams.replaced(model_config, "quantization", load.quantization_to_build(model_config)):
        model = original(model_config, *arguments, **keywords)
    load.after_build(model)
    return model


def _new_linear(
    original: Callable[..., None], layer: Any, *arguments: Any, **keywords: Any
) -> None:
    original(layer, *arguments, **keywords)
    load = Load.under_way
    if not load or not (load.is_encoded or load.active.replaces(LinearLayer)):
        return
    given = inspect.signature(original).bind(layer, *arguments, **keywords).arguments
    name = given.get("prefix", "")
    if reason := linear.reason_to_withhold(layer, name):
        load.active.withhold(reason, LinearLayer)
    else:
        layer.quant_method = PluginMethod(name, None if load.is_encoded else load.active.offer)


def _create_experts(
    original: Callable[..., None], method: Any, layer: Any, *rest: Any, **keywords: Any
) -> None:
    offer = Load.under_way and Load.under_way.experts
    if not (offer and isinstance(layer, seams.EXPERTS.get()) and offer.take(layer, keywords)):
        original(method, layer, *rest, **keywords)


def _find_weights(original: Callable[..., Any], loader: Any, *rest: Any, **keywords: Any) -> Any:
    found = original(loader, *rest, **keywords)
    loader._accel_files = found[1]
    if Load.under_way and Load.under_way.calibration:
        Load.under_way.calibration.look_up(found[1])
    return found


def _read_weights(
    original: Callable[..., Any], loader: Any, source: Any, *rest: Any, **keywords: Any
) -> Any:
    """Updates from disk come this way too."""
    tensors = original(loader, source, *rest, **keywords)  # It reads nothing until it is iterated.
    load = Load.under_way or Load.finished
    is_draft = getattr(source.model_config, "is_draft_model", False)
    if load and load.weights and load.is_read and not is_draft:
        return load.weights.read(loader._accel_files, tensors)
    return tensors


def _size_kv_cache(
    original: Callable[..., Any], runner: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Hold the plugins' scratch memory while the host counts what is free."""
    load = None if runner.is_draft_worker else Load.finished
    if load:
        load.settle_kv_cache(runner.kv_cache_dtype)
    holders = load.active.holders if load else []
    scratch = max((each.scratch_bytes for each in holders), default=0)
    if not scratch:
        return original(runner, *arguments, **keywords)
    # CUDA graphs allocate from a pool of their own, so there can be two of it.
    held = torch.empty(2 * scratch, dtype=torch.uint8, device=runner.device)
    result = original(runner, *arguments, **keywords)
    del held
    torch.cuda.empty_cache()
    return result
