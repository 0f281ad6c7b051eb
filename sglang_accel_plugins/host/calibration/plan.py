"""In the launcher: tokenize a plugin's calibration text, or find out why it cannot run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sglang_accel_plugins.core.manager import Plugin
from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.hookspecs import CalibrationText, EngineInfo
from sglang_accel_plugins.host import flags, seams

logger = logging.getLogger(__name__)

_MAX_LENGTH = 512
_NO_TOKENIZER = "the model has no tokenizer"


@dataclass(frozen=True)
class Plan:
    plugin: str
    samples: Sequence[list[int]] = ()
    text: str = ""
    """What the samples were made from. Their tokens may differ by day, with a chat template."""
    obstacle: str | None = None
    """Why there are no samples."""


def of(server_args: Any) -> Plan | None:
    return getattr(server_args, "_accel_calibration", None)


def make(plugin: Plugin, server_args: Any, engine: EngineInfo) -> None:
    """The plan goes to the ranks with `server_args`."""
    if text := plugin.ask("accel_calibration", settings=flags.settings_of(server_args)):
        if (other := of(server_args)) and other.plugin != plugin.name:
            raise AccelError(f"The plugins {other.plugin} and {plugin.name} cannot both calibrate.")
        server_args._accel_calibration = plan = _plan(plugin.name, text, server_args, engine)
        if plan.obstacle:
            warn(plugin.name, plan.obstacle)


def warn(plugin: str, obstacle: str) -> None:
    logger.warning("The %s plugin goes without calibration: %s.", plugin, obstacle)


def _plan(plugin: str, text: CalibrationText, server_args: Any, engine: EngineInfo) -> Plan:
    resolved, model = seams.RESOLVED_ARGS.get()(server_args), seams.MODEL_CONFIG.get()(server_args)
    obstacles = {
        "the weights are dummy": resolved.load_format == "dummy",
        "the weights are streamed only once": resolved.load_format == "runai_streamer",
        "the model is split into pipeline stages": resolved.pp_size > 1,
        "ranks may join later": resolved.elastic_ep_backend,
        "the model needs input for its encoder": model.is_encoder_decoder,
    }
    if obstacle := next((cause for cause, holds in obstacles.items() if holds), None):
        return Plan(plugin, obstacle=obstacle)
    if (tokenizer := _tokenizer(resolved)) is None:
        return Plan(plugin, obstacle=_NO_TOKENIZER)
    length = min(_MAX_LENGTH, model.context_len - 1, engine.most_tokens or _MAX_LENGTH)
    samples = text.tokenize(tokenizer, length)
    if max(map(max, samples)) >= model.vocab_size:
        return Plan(plugin, obstacle="the tokenizer has tokens that the model lacks")
    return Plan(plugin, samples, f"{text.identity}, {resolved.tokenizer_path}, {length}")


def _tokenizer(resolved: Any) -> Any:
    """With `--skip-tokenizer-init` too. Without its files, transformers may make an empty one."""
    try:
        tokenizer = seams.TOKENIZER.get()(
            resolved.tokenizer_path,
            tokenizer_mode=resolved.tokenizer_mode,
            trust_remote_code=resolved.trust_remote_code,
            revision=resolved.revision,
        )
        probe = tokenizer.encode("one two three", add_special_tokens=False)
    except Exception as error:  # Each kind of tokenizer has its own.
        logger.info("No tokenizer at %s: %s", resolved.tokenizer_path, explain(error))
        return None
    return tokenizer if len(set(probe)) > 2 else None
