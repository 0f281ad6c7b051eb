"""Time engines in turns: in_turns.py ROUNDS "SHARED FLAGS" "FLAGS OF ONE" "FLAGS OF ANOTHER" ...

`sglang-accel compare` times one engine after the other. The CPU's speed drifts meanwhile, by more
than the few percent that a short prefill gains. Here all engines are up at once, and all but one
are paused, so that each sees the same drift. With --profile, each then shows where its time goes.
Engines that have the KV cache for it also serve 128 requests at once.
"""

import multiprocessing
import os
import shlex
import signal
import statistics
import sys
from collections import defaultdict

from step_profile import profile

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.cli.compare.measure import timer
from sglang_accel_plugins.host import engine

PROMPT, STEPS = 1024, 128
PREFILLS = {1: 30, 32: 1}  # For each batch size, in each round.
CONCURRENT, SERVED_PROMPT, SERVED_TOKENS = 128, 512, 256  # For the throughput.


def serve(flags, pipe):
    os.setsid()
    with engine.running(host_flags.prepare(flags)) as running:
        timers = {size: timer(running, size, PROMPT) for size in PREFILLS}
        info = running.get_server_info()
        for milliseconds in timers.values():
            milliseconds(4)
        has_room = info["max_total_num_tokens"] > CONCURRENT * (SERVED_PROMPT + SERVED_TOKENS)
        if served := has_room and timer(running, CONCURRENT, SERVED_PROMPT):
            served(4)
        pipe.send({"plugins": list(info["accel_plugins"]), **info["accel_memory"]})
        while pipe.recv():
            figures = {}
            for size, milliseconds in timers.items():
                timers[1](1)  # Wakes the processes.
                prefill = statistics.median(milliseconds(1) for _ in range(PREFILLS[size]))
                figures[f"prefill, batch {size}"] = prefill
                figures[f"decode step, batch {size}"] = (milliseconds(1 + STEPS) - prefill) / STEPS
            if served:
                figures[f"{CONCURRENT} requests of {SERVED_TOKENS} new tokens"] = served(
                    SERVED_TOKENS
                )
            pipe.send(figures)
        for size, milliseconds in timers.items():
            profile(running, size, milliseconds)
        pipe.send(None)
        pipe.recv()  # Until it is killed with the others.


def report(times, variants):
    for figure, by_variant in times.items():
        first = statistics.median(by_variant[variants[0]])
        for variant, samples in by_variant.items():
            median, span = statistics.median(samples), f"{min(samples):.2f}-{max(samples):.2f}"
            print(f"{figure}, {variant}: {median:.2f} ms ({span}), {first / median:.3f}x as fast")


def main(rounds, shared, *variants, profiling):
    context, engines = multiprocessing.get_context("spawn"), {}
    for variant in variants:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(shlex.split(f"{shared} {variant}"), theirs))
        process.start()
        theirs.close()
        engines[variant] = (process.pid, ours)
    times = defaultdict(lambda: defaultdict(list))
    try:
        for variant, (group, pipe) in engines.items():
            print(variant, pipe.recv(), flush=True)
            os.killpg(group, signal.SIGSTOP)
        for _ in range(int(rounds)):
            for variant, (group, pipe) in engines.items():
                os.killpg(group, signal.SIGCONT)
                pipe.send(True)
                for figure, time in pipe.recv().items():
                    times[figure][variant].append(time)
                os.killpg(group, signal.SIGSTOP)
        report(times, variants)
        for variant, (group, pipe) in engines.items() if profiling else ():
            print(variant, flush=True)
            os.killpg(group, signal.SIGCONT)
            pipe.send(False)
            pipe.recv()
            os.killpg(group, signal.SIGSTOP)
    finally:
        for group, _ in engines.values():
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main(*(a for a in sys.argv[1:] if a != "--profile"), profiling="--profile" in sys.argv)
