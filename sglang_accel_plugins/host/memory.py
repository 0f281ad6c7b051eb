"""How much memory a loaded model takes on one rank."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sglang_accel_plugins.layer_types import LinearImplementation


def measure(runner: Any, linears: Sequence[LinearImplementation]) -> dict[str, Any]:
    tensors = itertools.chain(runner.model.parameters(), runner.model.buffers())
    total = sum(map(_bytes, tensors)) + sum(linear.stored_bytes for linear in linears)
    peak = torch.cuda.max_memory_allocated() if runner.device == "cuda" else None
    memory = {"weight_bytes": total, "load_peak_bytes": peak}
    if runner.device == "cpu":
        memory["own_type_bytes"] = total - _widening(runner, linears)
    return memory


def _widening(runner: Any, linears: Sequence[LinearImplementation]) -> int:
    """The bytes that a dry run adds, since it computes in fp32 whatever the model's own type is."""
    config = runner.model_config
    named = [getattr(each, "dtype", None) for each in (config.hf_text_config, config.hf_config)]
    own = next(dtype for dtype in (*named, config.dtype) if isinstance(dtype, torch.dtype))
    widened = sum(_bytes(w) for w in runner.model.parameters() if w.dtype == config.dtype)
    widened += sum(linear.bytes_in_dtype for linear in linears)
    return max(widened - widened * own.itemsize // int(config.dtype.itemsize), 0)


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.size().numel() * tensor.dtype.itemsize
