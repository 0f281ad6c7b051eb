"""Checks in the launching process, before any worker starts or any weight loads."""

import json
import logging
from collections.abc import Callable
from typing import Any

from sglang_accel_plugins import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import EngineInfo
from sglang_accel_plugins.host import flags, seams
from sglang_accel_plugins.versions import installed_version

logger = logging.getLogger(__name__)

# The formats that hand each 16-bit tensor to its layer's weight loader, where we intercept it.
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
# Host settings that move or share a layer's 16-bit weight, each with the test for being on.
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
    return EngineInfo(
        device=resolved.device,
        dtype=model_config.dtype,
        quantization=model_config.quantization or ("an unnamed method" if stored else None),
        deterministic=resolved.enable_deterministic_inference,
    )


def _resolve(original: Callable[[Any], None], server_args: Any) -> None:
    settings = flags.settings_of(server_args)
    with flags.plain_errors(server_args):
        plugins = manager.installed().select(settings)
        if not plugins or getattr(server_args, "_accel_checked", False):
            return original(server_args)
        _check_host()
        _replace_torch_native_llama(server_args)
        original(server_args)
        engine = engine_info(server_args, seams.MODEL_CONFIG.get()(server_args))
        for plugin in plugins:
            plugin.check(settings, engine)
            if plugin.implements("accel_linear"):
                _check_weights_reach(plugin.name, seams.RESOLVED_ARGS.get()(server_args))
        server_args._accel_checked = True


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


def _check_weights_reach(plugin: str, resolved: Any) -> None:
    if resolved.load_format not in _LOAD_FORMATS:
        raise AccelError(
            f"The {plugin} plugin cannot convert weights from --load-format "
            f"{resolved.load_format}. Use one of: {', '.join(_LOAD_FORMATS)}."
        )
    for field, is_on in _NEED_HOST_WEIGHTS.items():
        if is_on(getattr(resolved, field)):
            raise AccelError(
                f"--{field.replace('_', '-')} works on SGLang's own copy of the weights, which "
                f"the {plugin} plugin replaces. Drop the flag, or use --no-plugin {plugin}."
            )
