"""Let the plugins read the checkpoint's config files, at the moment when the host reads them.

The launcher's answer joins the settings, so that every rank acts on the same one.
"""

import functools
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles, is_downloaded
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import flags, seams
from sglang_accel_plugins.settings import Settings

logger = logging.getLogger(__name__)

_HOSTS_NAME, _MODELOPT_FILE = "modelopt_fp8", "hf_quant_config.json"
_server_args: ContextVar[Any] = ContextVar("server_args", default=None)


def install() -> None:
    seams.NEW_MODEL_CONFIG.wrap(_new_model_config)
    seams.READ_QUANTIZATION.wrap(_read_quantization)


def served_checkpoint(model_config: Any) -> Checkpoint | None:
    return getattr(model_config, "_accel_checkpoint", None)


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
    is_new = not (model_config.is_draft_model or served_checkpoint(model_config))
    if server_args is not None and is_new:
        model_config._accel_checkpoint = _to_serve(server_args, model_config, hosts_reading)
    if not (served := served_checkpoint(model_config)):
        return hosts_reading()
    if not builds_as_fp8(served):
        model_config.quantization = None
        for config in (model_config.hf_config, model_config.hf_text_config):
            vars(config).pop("quantization_config", None)
        return None
    # To the host, every variant is plain FP8: the one that it knows.
    if isinstance(block := getattr(model_config.hf_config, "quantization_config", None), dict):
        block["quant_method"] = _HOSTS_NAME
    return {"quant_method": _HOSTS_NAME}


def _to_serve(
    server_args: Any, model_config: Any, hosts_reading: Callable[[], Any]
) -> Checkpoint | None:
    settings = flags.settings_of(server_args)
    if not flags.are_checked(server_args):
        files = _files(model_config, hosts_reading)
        settings = replace(
            settings, checkpoint=_describe(settings, files, model_config.quantization)
        )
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
    configs = (model_config.hf_config, model_config.hf_text_config)
    blocks = [getattr(config, "quantization_config", None) for config in configs]
    block = next(filter(None, blocks), None)
    known: dict[str, Any] = {
        "config.json": {"quantization_config": block if isinstance(block, dict) else None}
    }
    if not (block or os.path.exists(model)):
        hosts_reading()  # Downloads ModelOpt's file, if there is one on the main branch.
        if not revision and not is_downloaded(model, _MODELOPT_FILE):
            known[_MODELOPT_FILE] = None
    return ModelFiles(model, revision, known)


def _describe(settings: Settings, files: ModelFiles, asked: str | None) -> Checkpoint | None:
    plugins = manager.installed()
    try:
        found = plugins.describe(files, without=settings.no_plugins)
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
    fitting = (None, checkpoint.method, _HOSTS_NAME if as_fp8 else None)
    if not checkpoint.not_served and asked not in fitting:
        why_not, needs_plugin = f"--quantization asks for {asked}", checkpoint.needs_plugin
        return replace(checkpoint, not_served=why_not, needs_plugin=needs_plugin and not as_fp8)
    return checkpoint
