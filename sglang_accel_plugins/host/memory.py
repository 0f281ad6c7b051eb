"""How much memory a loaded model takes on one rank."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sglang_accel_plugins.layer_types import WeightsImplementation


def measure(runner: Any, holders: Sequence[WeightsImplementation]) -> dict[str, Any]:
    tensors = itertools.chain(runner.model.parameters(), runner.model.buffers())
    total = sum(map(_bytes, tensors)) + sum(holder.stored_bytes for holder in holders)
    peak = torch.cuda.max_memory_allocated() if runner.device == "cuda" else None
    memory = {"weight_bytes": total, "load_peak_bytes": peak}
    if runner.device == "cpu":
        memory["own_type_bytes"] = total - _widening(runner, holders)
    return memory


def _widening(runner: Any, holders: Sequence[WeightsImplementation]) -> int:
    """The bytes that a dry run adds, since it computes in fp32 whatever the model's own type is."""
    config = runner.model_config
    named = [getattr(each, "dtype", None) for each in (config.hf_text_config, config.hf_config)]
    own = next(dtype for dtype in (*named, config.dtype) if isinstance(dtype, torch.dtype))
    widened = sum(_bytes(w) for w in runner.model.parameters() if w.dtype == config.dtype)
    widened += sum(holder.bytes_in_dtype for holder in holders)
    return max(widened - widened * own.itemsize // int(config.dtype.itemsize), 0)


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.size().numel() * tensor.dtype.itemsize
