"""Compile in threads. NVRTC and ptxas run without Python's lock."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

_MAX_THREADS = 16


def in_parallel(jobs: Iterable[Callable[[], object]]) -> None:
    """On this thread's GPU and stream, which a new thread would not know. Failures are dropped."""
    if not (jobs := list(jobs)):
        return
    threads, stream = min(len(os.sched_getaffinity(0)), _MAX_THREADS), torch.cuda.current_stream()
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_stream, initargs=(stream,)) as pool:
        for job in jobs:
            pool.submit(job)
