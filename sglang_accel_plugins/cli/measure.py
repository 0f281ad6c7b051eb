"""Time one engine. It runs in a process of its own, since a failing engine kills its parent."""

import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import engine


@dataclass(frozen=True)
class Workload:
    batch_sizes: Sequence[int]
    input_len: int
    output_len: int
    repeats: int


def measure(flags: Sequence[str], workload: Workload) -> dict[str, Any]:
    """The figures for an engine with these flags, or {"error": why there are none}."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(flags, workload, sender))
    process.start()
    sender.close()
    try:
        result: dict[str, Any] = receiver.recv()
        process.join(30)
        return result
    except EOFError:
        return {"error": "The engine stopped. The log above says why."}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.kill()
        process.join()


def _child(flags: Sequence[str], workload: Workload, sender: Connection) -> None:
    os.setsid()  # So that the parent can end the engine's workers too.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        with engine.running(host_flags.prepare(flags)) as running:
            sender.send(_figures(running, workload))
    except (AccelError, SystemExit) as error:
        bad_flags = isinstance(error, SystemExit) and isinstance(error.code, int)
        message = "SGLang refused the flags." if bad_flags else str(error).removeprefix("error: ")
        sender.send({"error": message})


def _figures(running: Any, workload: Workload) -> dict[str, Any]:
    import torch

    info = running.get_server_info()
    batch, length = max(workload.batch_sizes), workload.input_len + workload.output_len + 1
    # Otherwise the engine would queue or cut requests, and we would time something else.
    most_requests = info["internal_states"][0]["effective_max_running_requests_per_dp"]
    if batch * length > info["max_total_num_tokens"] or batch > most_requests:
        raise AccelError(
            f"{batch} requests of {length} tokens do not run at once: the engine takes "
            f"{most_requests} requests and {info['max_total_num_tokens']} tokens. "
            "Lower --batch-size or --input-len."
        )
    if length > info["max_req_input_len"]:
        raise AccelError(
            f"The model takes {info['max_req_input_len']} tokens, not {length}. Lower --input-len."
        )
    return {
        "gpu": torch.cuda.get_device_name() if info["device"] == "cuda" else None,
        "accel_plugins": info["accel_plugins"],
        **info["accel_memory"],
        "batches": {
            str(size): _time_batch(running, size, workload) for size in workload.batch_sizes
        },
    }


def timer(running: Any, size: int, input_len: int) -> Callable[[int], float]:
    """A function that times a batch of new random prompts, given its number of new tokens."""
    vocabulary = range(running.tokenizer_manager.model_config.vocab_size)
    chance = random.Random(size)

    def milliseconds(new_tokens: int) -> float:
        prompts = [chance.choices(vocabulary, k=input_len) for _ in range(size)]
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
    wholes = [milliseconds(1 + workload.output_len) for _ in range(workload.repeats)]
    steps = [(whole - prefill["median"]) / workload.output_len for whole in wholes]
    return {"prefill_ms": prefill, "decode_step_ms": _summary(steps)}


def _summary(samples: list[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
