"""Time short GPU work the way a server runs it: replayed from a CUDA graph."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]


def copies_to_outgrow_cache(size_bytes: int) -> int:
    """How many copies of an operand to cycle through, so that none is still in the L2 cache."""
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return int(min(48, max(2, -(-2 * cache // size_bytes))))


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """One for all timers, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


class GraphTimer:
    """Times calls that have run before, since nothing can compile during a capture."""

    def __init__(self) -> None:
        self._stream = _side_stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # Keeps the pool, so its memory is reused.

    def _capture(self, calls: Calls) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        calls[0]()  # cuBLAS sets up its workspace on first use of a stream.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        self._last = graph
        return graph

    def in_turns(self, ways: Sequence[Calls], rounds: int) -> list[list[float]]:
        """For each way and round, the microseconds that its calls take on average.

        The ways take turns, forth and back, since a busy GPU lowers its clock by a tenth or more.
        """
        order = [
            i for turn in range(rounds) for i in sorted(range(len(ways)), reverse=turn % 2 > 0)
        ]
        marks = [torch.cuda.Event(True) for _ in range(len(order) + 1)]  # type: ignore[no-untyped-call]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graphs = [self._capture(calls) for calls in ways]
            for graph in graphs:  # The first replay also uploads it.
                graph.replay()
            marks[0].record(self._stream)
            for i, mark in zip(order, marks[1:], strict=True):
                graphs[i].replay()
                mark.record(self._stream)
        self._stream.synchronize()
        times: list[list[float]] = [[] for _ in ways]
        for i, (start, end) in zip(order, itertools.pairwise(marks), strict=True):
            times[i].append(start.elapsed_time(end) * 1e3 / len(ways[i]))
        return times

    def median(self, calls: Calls, repeats: int = 3) -> float:
        return statistics.median(self.in_turns([calls], repeats)[0])
