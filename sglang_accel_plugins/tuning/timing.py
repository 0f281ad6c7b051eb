"""Time short GPU work the way a server runs it: replayed from a CUDA graph."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch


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

    def samples(self, calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
        """Microseconds for each call, averaged over `calls`, once for each repeat."""
        graph = torch.cuda.CUDAGraph()
        marks = [torch.cuda.Event(True) for _ in range(repeats + 1)]  # type: ignore[no-untyped-call]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            calls[0]()  # cuBLAS sets up its workspace on first use of a stream.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
            for mark in marks:
                graph.replay()
                mark.record(self._stream)
        self._stream.synchronize()
        self._last = graph
        return [a.elapsed_time(b) * 1e3 / len(calls) for a, b in itertools.pairwise(marks)]

    def median(self, calls: Sequence[Callable[[], object]], repeats: int = 3) -> float:
        return statistics.median(self.samples(calls, repeats))
