"""Let the plugins read the checkpoint's config files, at the moment when the host reads them.

The launcher's answer joins the settings, so that every rank acts on the same one.
"""

import functools
import itertools
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles, is_downloaded
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import flags, seams
from sglang_accel_plugins.settings import Settings

logger = logging.getLogger(__name__)

_HOSTS_NAME, _MODELOPT_FILE = "modelopt_fp8", "hf_quant_config.json"
_KEYS = ("quantization_config", "compression_config")
_server_args: ContextVar[Any] = ContextVar("server_args", default=None)


def install() -> None:
    seams.NEW_MODEL_CONFIG.wrap(_new_model_config)
    seams.READ_QUANTIZATION.wrap(_read_quantization)
    seams.SHARED_EXPERTS.wrap(_shared_experts)


def served_checkpoint(model_config: Any) -> Checkpoint | None:
    return getattr(model_config, "_accel_checkpoint", None)


def _is_ours(model_config: Any) -> bool:
    return bool(served_checkpoint(model_config) or getattr(model_config, "_accel_is_source", False))


def _configs(model_config: Any) -> tuple[Any, Any]:
    return model_config.hf_config, model_config.hf_text_config


def builds_as_fp8(checkpoint: Checkpoint | None) -> bool:
    """For a checkpoint that a plugin serves: whether the host is told that it is plain FP8.

    The host can then serve the FP8 layers that plugins cannot. Any other is 16-bit to the host.
    """
    return checkpoint is not None and checkpoint.method == "modelopt"


def _new_model_config(
    original: Callable[..., Any], server_args: Any, *arguments: Any, **keywords: Any
) -> Any:
    token = _server_args.set(server_args)
    try:
        return original(server_args, *arguments, **keywords)
    finally:
        _server_args.reset(token)


def _read_quantization(original: Callable[[Any], Any], model_config: Any) -> Any:
    server_args, hosts_reading = _server_args.get(), functools.cache(lambda: original(model_config))
    is_new = not (model_config.is_draft_model or _is_ours(model_config))
    if server_args is not None and is_new:
        model_config._accel_checkpoint = _to_serve(server_args, model_config, hosts_reading)
        model_config._accel_is_source = flags.settings_of(server_args).source is not None
    if not _is_ours(model_config):
        return hosts_reading()
    if not builds_as_fp8(served_checkpoint(model_config)):
        model_config.quantization, model_config.hf_quant_config = None, {}
        for config, key in itertools.product(_configs(model_config), _KEYS):
            vars(config).pop(key, None)
        return None
    # To the host, every variant is plain FP8: the one that it knows.
    if isinstance(block := getattr(model_config.hf_config, "quantization_config", None), dict):
        block["quant_method"] = _HOSTS_NAME
    return {"quant_method": _HOSTS_NAME}


def _shared_experts(original: Callable[..., Any], model_class: Any, *rest: Any) -> Any:
    """Checkpoints often keep shared experts in more bits, which a 16-bit model would not know."""
    found = original(model_class, *rest)
    served = served_checkpoint(seams.MODEL_CONFIG.get()(seams.CURRENT_ARGS.get()()))
    if not (found.num_fused_shared_experts and served and not builds_as_fp8(served)):
        return found
    reason = "A plugin serves this checkpoint's experts."
    return original(SimpleNamespace(shared_experts_fusion_disable_reason=lambda *_: reason), *rest)


def _to_serve(
    server_args: Any, model_config: Any, hosts_reading: Callable[[], Any]
) -> Checkpoint | None:
    settings = flags.settings_of(server_args)
    if not flags.are_checked(server_args):
        files = _files(model_config, hosts_reading)
        source = None if model_config.quantization else _source(settings, files)
        found = None if source else _describe(settings, files, model_config.quantization)
        settings = replace(settings, checkpoint=found, source=source)
        flags.change_settings(server_args, settings)
    checkpoint = settings.checkpoint
    if checkpoint is None:
        return None
    if checkpoint.not_served and checkpoint.needs_plugin:
        raise AccelError(
            f"Cannot serve this {checkpoint.method} checkpoint: {checkpoint.not_served}."
        )
    plugins = manager.installed().asked_for(settings)
    has_plugin = any(plugin.implements("accel_stored_linear") for plugin in plugins)
    return checkpoint if has_plugin and not checkpoint.not_served else None


def _files(model_config: Any, hosts_reading: Callable[[], Any]) -> ModelFiles:
    """Engines without plugins call this too, so it asks the Hub for no more than the host does.

    The exceptions are where the host could miss ModelOpt's file: on another revision, and beside a
    config.json that names ModelOpt.
    """
    model, revision = model_config.model_path, model_config.revision
    blocks = {
        key: next(filter(None, (getattr(own, key, None) for own in _configs(model_config))), None)
        for key in _KEYS
    }
    known: dict[str, Any] = {
        "config.json": {key: block for key, block in blocks.items() if isinstance(block, dict)}
    }
    if not (blocks["quantization_config"] or os.path.exists(model)):
        hosts_reading()  # Downloads ModelOpt's file, if there is one on the main branch.
        if not revision and not is_downloaded(model, _MODELOPT_FILE):
            known[_MODELOPT_FILE] = None
    return ModelFiles(model, revision, known)


def _source(settings: Settings, files: ModelFiles) -> Checkpoint | None:
    plugins = manager.installed().select(settings, early=True)
    answers = (plugin.ask("accel_source", settings=settings, files=files) for plugin in plugins)
    return next(filter(None, answers), None)


def _describe(settings: Settings, files: ModelFiles, asked: str | None) -> Checkpoint | None:
    plugins = manager.installed()
    try:
        found = plugins.describe(files, settings.plugins, settings.no_plugins)
    except AccelError as error:
        named = [plugin for name, plugin in plugins.plugins.items() if name in settings.plugins]
        if any(plugin.implements("accel_checkpoint") for plugin in named):
            raise
        logger.warning("%s The checkpoint is left to SGLang's own code.", error)
        return None
    if found is None:
        if asked == "modelopt" and "modelopt-fp8" not in settings.no_plugins:
            logger.warning("This is no ModelOpt checkpoint, so it is left to SGLang's own code.")
        return None
    checkpoint, as_fp8 = found[1], builds_as_fp8(found[1])
    if checkpoint.opt_in and found[0] not in settings.plugins:
        return None
    if checkpoint.opt_in and asked not in (None, checkpoint.method):
        raise AccelError(
            f"--quantization {asked} and --plugin {found[0]} do the same job. Drop one."
        )
    fitting = (None, checkpoint.method, _HOSTS_NAME if as_fp8 else None)
    if not checkpoint.not_served and asked not in fitting:
        why_not, needs_plugin = f"--quantization asks for {asked}", checkpoint.needs_plugin
        return replace(checkpoint, not_served=why_not, needs_plugin=needs_plugin and not as_fp8)
    return checkpoint
