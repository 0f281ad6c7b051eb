"""`--calibration`, which the gemlite and torchao plugins share."""

import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

from sglang_accel_plugins import CalibrationText, Option, Settings
from sglang_accel_plugins.quant.algorithms import text_samples
from sglang_accel_plugins.quant.scheme import Scheme

logger = logging.getLogger(__name__)

OPTION = Option(
    "calibration",
    "A .txt or .jsonl file to calibrate a gemlite-*, int4wo-* or int8dq scheme on, in place of the "
    "built-in text. none turns calibration off.",
)
MAX_TOKENS, _SAMPLE_LENGTH = 8192, 512


def is_off(settings: Settings) -> bool:
    return str(settings.get(OPTION.name, "")).lower() == "none"


def text(settings: Settings, scheme: Scheme | None) -> CalibrationText | None:
    """`scheme` is None for a quantized checkpoint."""
    file = settings.get(OPTION.name)
    if is_off(settings):
        return None
    if scheme is None or not scheme.is_calibrated:
        if file:  # No error, since `compare` gives all its variants the same flags.
            logger.warning("%s does not use %s.", scheme or "A quantized checkpoint", OPTION.flag)
        return None
    count = MAX_TOKENS // _SAMPLE_LENGTH
    own = text_samples.read(Path(file).expanduser(), count, _SAMPLE_LENGTH) if file else None
    contents = [passage[1:] for passage in own or text_samples.built_in(chat=True)]
    identity = hashlib.sha256(ascii(contents).encode()).hexdigest()
    return CalibrationText(identity, functools.partial(_tokenize, own))


def _tokenize(
    own: list[text_samples.Passage] | None, tokenizer: Any, length: int
) -> list[list[int]]:
    sizes = (MAX_TOKENS // length, length)
    if own:
        return text_samples.tokenize(own, tokenizer, *sizes)
    return text_samples.tokenize_built_in(tokenizer, *sizes)
