"""The checkpoints that transformers writes with torchao."""

from collections.abc import Sequence

from sglang_accel_plugins import Checkpoint
from sglang_accel_plugins.quant.formats.base import Format, Tensors, Weights
from sglang_accel_plugins.quant.formats.torchao import config


def _read(checkpoint: Checkpoint, files: Sequence[str], tensors: Tensors) -> Weights:
    from sglang_accel_plugins.quant.formats.torchao.tensors import read

    return read(files, tensors)


FORMAT = Format(config.METHOD, config.describe, _read, config.scheme_for)
