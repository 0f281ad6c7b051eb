"""Checks in the launching process, before any worker starts or any weight loads."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import EngineInfo
from sglang_accel_plugins.host import flags, seams
from sglang_accel_plugins.host.calibration import plan
from sglang_accel_plugins.host.loading import detection
from sglang_accel_plugins.host.overlap import modes
from sglang_accel_plugins.settings import flag_of
from sglang_accel_plugins.utils.versions import installed_version

logger = logging.getLogger(__name__)

# The formats that hand each tensor to its layer's weight loader, where we intercept it.
_LOAD_FORMATS = (
    "auto",
    "safetensors",
    "pt",
    "npcache",
    "mistral",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "dummy",
)
# Of those, the ones whose files `accel_weights` gets to see.
_ENCODED_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "dummy")
# Host settings that move or share a layer's weight, each with the test for being on.
_NEED_HOST_WEIGHTS: dict[str, Callable[[Any], bool]] = {
    "cpu_offload_gb": lambda value: value > 0,
    "offload_group_size": lambda value: value > 0,
    "startup_weight_load_mode": lambda value: value != "serial",
    "weight_cache_mode": lambda value: value != "off",
}


def install() -> None:
    seams.RESOLVE.wrap(_resolve)


def engine_info(server_args: Any, model_config: Any) -> EngineInfo:
    resolved = seams.RESOLVED_ARGS.get()(server_args)
    stored = getattr(model_config.hf_config, "quantization_config", None)
    served = detection.served_checkpoint(model_config)
    unknown = served.method if served else "an unnamed method" if stored else None
    return EngineInfo(
        device=resolved.device,
        dtype=model_config.dtype,
        quantization=model_config.quantization or unknown,
        deterministic=resolved.enable_deterministic_inference,
        most_tokens=_max_tokens(resolved),
        calibrates=bool((planned := plan.of(server_args)) and planned.samples),
        is_dummy=resolved.load_format == "dummy",
    )


def _max_tokens(resolved: Any) -> int:
    chunk = resolved.chunked_prefill_size or -1
    most: int = chunk if chunk > 0 else resolved.max_prefill_tokens
    return min(most, resolved.max_total_tokens or most)


def _resolve(original: Callable[[Any], None], server_args: Any) -> None:
    if flags.are_checked(server_args):
        return original(server_args)
    with flags.plain_errors(server_args):
        asked = manager.installed().select(flags.settings_of(server_args), early=True)
        if asked:
            _check_host()
            _replace_torch_native_llama(server_args)
        original(server_args)  # Reads the checkpoint's config, which may turn a plugin on.
        for plugin in asked:
            _check(plugin, server_args)
        settings = flags.settings_of(server_args)
        for sentence in settings.checkpoint.disagreements if settings.checkpoint else ():
            logger.warning("%s", sentence)
        for plugin in manager.installed().select(settings):
            if plugin not in asked:
                _check_or_step_aside(plugin, server_args)
        server_args._accel_checked = True


def _check(plugin: manager.Plugin, server_args: Any) -> None:
    engine = engine_info(server_args, seams.MODEL_CONFIG.get()(server_args))
    settings = flags.settings_of(server_args)
    plugin.check(settings, engine)
    resolved = seams.RESOLVED_ARGS.get()(server_args)
    stored = settings.checkpoint if plugin.implements("accel_stored_linear") else None
    if stored or plugin.implements("accel_linear") or plugin.implements("accel_experts"):
        needs_files = settings.source or (stored and not detection.builds_as_fp8(stored))
        formats = _ENCODED_FORMATS if needs_files else _LOAD_FORMATS
        _check_weights_reach(plugin.name, resolved, formats)
    if plugin.implements("accel_overlap"):
        modes.check(plugin.name, resolved)
    if detection.builds_as_fp8(stored) and (resolved.enable_lora or resolved.lora_paths):
        raise AccelError(
            f"The {plugin.name} plugin does not serve LoRA adapters on an FP8 checkpoint."
        )
    plan.make(plugin, server_args, engine)


def _check_or_step_aside(plugin: manager.Plugin, server_args: Any) -> None:
    """The checkpoint alone turned this plugin on, and the host may know how to serve it."""
    try:
        _check(plugin, server_args)
    except AccelError as error:
        if (checkpoint := flags.settings_of(server_args).checkpoint) and checkpoint.needs_plugin:
            raise
        logger.warning("The checkpoint is left to SGLang's own code. %s", error)
        flags.change_settings(server_args, replace(flags.settings_of(server_args), checkpoint=None))
    else:
        _check_host()


def _check_host() -> None:
    version, tested = installed_version("sglang"), " or ".join(seams.TESTED_VERSIONS)
    if faults := seams.faults():
        raise AccelError(
            f"The plugins cannot attach to SGLang {version}: {'; '.join(faults)}. "
            f"Install SGLang {tested}, or start without plugins."
        )
    if version not in seams.TESTED_VERSIONS:
        logger.warning(
            "The plugins are tested with SGLang %s, not %s. Every seam is there, so trying it.",
            tested,
            version,
        )


def _replace_torch_native_llama(server_args: Any) -> None:
    try:
        overrides = json.loads(server_args.json_model_override_args)
        if overrides["architectures"] != ["TorchNativeLlamaForCausalLM"]:
            return
    except (ValueError, TypeError, KeyError):
        return  # No such override. SGLang reports a malformed one itself.
    overrides["architectures"] = ["LlamaForCausalLM"]
    server_args.json_model_override_args = json.dumps(overrides)
    logger.warning(
        "Serving LlamaForCausalLM in place of TorchNativeLlamaForCausalLM. SGLang does not load "
        "that class's weights correctly, and the plugins do not need it: drop the override."
    )


def _check_weights_reach(plugin: str, resolved: Any, formats: tuple[str, ...]) -> None:
    if resolved.load_format not in formats:
        raise AccelError(
            f"The {plugin} plugin cannot convert weights from --load-format "
            f"{resolved.load_format}. Use one of: {', '.join(formats)}."
        )
    for field, is_on in _NEED_HOST_WEIGHTS.items():
        if is_on(getattr(resolved, field)):
            raise AccelError(
                f"{flag_of(field)} works on SGLang's own copy of the weights, which "
                f"the {plugin} plugin replaces. Drop the flag, or use --no-plugin {plugin}."
            )
