"""Checkpoints with whole zero points: GPTQ, AWQ, AutoRound, and compressed-tensors' packed ones."""

from collections.abc import Sequence

from sglang_accel_plugins import Checkpoint
from sglang_accel_plugins.quant.formats.base import Format, Tensors, Weights
from sglang_accel_plugins.quant.formats.wna16 import auto_round, awq, compressed, gptq
from sglang_accel_plugins.quant.formats.wna16.rules import describer, scheme_for


def _read(checkpoint: Checkpoint, files: Sequence[str], tensors: Tensors) -> Weights:
    from sglang_accel_plugins.quant.formats.wna16.tensors import read

    return read(checkpoint.details, tensors)


FORMATS = [
    Format(own.METHOD, describer(own.METHOD, own.describe), _read, scheme_for)
    for own in (gptq, awq, auto_round, compressed)
]
