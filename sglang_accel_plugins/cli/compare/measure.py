"""The speed, memory and scores of one engine."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.cli.compare import accuracy
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import engine
from sglang_accel_plugins.quant.algorithms.text_samples import Passage


@dataclass(frozen=True)
class Workload:
    batch_sizes: Sequence[int]
    input_len: int
    output_len: int
    repeats: int
    samples: int


def measure(flags: Sequence[str], workload: Workload, text: Sequence[Passage]) -> dict[str, Any]:
    """Random weights, or an engine without a tokenizer, get no `scores`."""
    with engine.running(host_flags.prepare(flags)) as running:
        import torch

        info = running.get_server_info()
        _check_room(info, workload)
        memory = info["accel_memory"]
        figures = {
            "gpu": torch.cuda.get_device_name() if info["device"] == "cuda" else None,
            "accel_plugins": info["accel_plugins"],
            "weight_bytes": memory.get("own_type_bytes", memory["weight_bytes"]),
            "load_peak_bytes": memory["load_peak_bytes"],
        }
        print("Measuring", flush=True)
        tokenizer, max_length = running.tokenizer_manager.tokenizer, info["max_req_input_len"] - 2
        if info["load_format"] != "dummy" and tokenizer is not None:
            samples = accuracy.tokenize(text, tokenizer, workload.samples, max_length)
            figures["scores"] = accuracy.score(running, samples)
        batches = {str(size): _time_batch(running, size, workload) for size in workload.batch_sizes}
        return figures | {"batches": batches}


def _check_room(info: dict[str, Any], workload: Workload) -> None:
    batch, length = max(workload.batch_sizes), workload.input_len + workload.output_len + 1
    # Otherwise the engine would queue or cut requests, and we would time something else.
    max_requests = info["internal_states"][0]["effective_max_running_requests_per_dp"]
    if batch * length > info["max_total_num_tokens"] or batch > max_requests:
        raise AccelError(
            f"{batch} requests of {length} tokens do not run at once: the engine takes "
            f"{max_requests} requests and {info['max_total_num_tokens']} tokens. "
            "Lower --batch-size or --input-len."
        )
    if length > info["max_req_input_len"]:
        raise AccelError(
            f"The model takes {info['max_req_input_len']} tokens, not {length}. Lower --input-len."
        )


def timer(running: Any, size: int, input_len: int) -> Callable[[int], float]:
    """A function that times a batch of new random prompts, given its number of new tokens."""
    vocabulary = range(running.tokenizer_manager.model_config.vocab_size)
    rng = random.Random(size)

    def milliseconds(new_tokens: int) -> float:
        prompts = [rng.choices(vocabulary, k=input_len) for _ in range(size)]
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        start = time.perf_counter()
        running.generate(input_ids=prompts, sampling_params=sampling)
        return (time.perf_counter() - start) * 1e3

    return milliseconds


def _time_batch(running: Any, size: int, workload: Workload) -> dict[str, Any]:
    milliseconds = timer(running, size, workload.input_len)
    milliseconds(1 + workload.output_len)
    milliseconds(1)
    prefill = _summary([milliseconds(1) for _ in range(workload.repeats)])
    totals = [milliseconds(1 + workload.output_len) for _ in range(workload.repeats)]
    steps = [(whole - prefill["median"]) / workload.output_len for whole in totals]
    return {"prefill_ms": prefill, "decode_step_ms": _summary(steps)}


def _summary(samples: list[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
