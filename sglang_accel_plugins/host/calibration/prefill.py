"""Run samples through a rank's model as SGLang's one-batch benchmark does.

That needs no scheduler, so the radix cache and the metrics see nothing of them.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.host import seams


class _Ran(Exception):
    """Skips the sampling, which an embedding model lacks."""


def run(runner: Any, samples: Sequence[list[int]]) -> None:
    benchmark, host_forward = seams.one_batch_benchmark(), runner.forward

    def forward(batch: Any) -> None:
        host_forward(batch)
        raise _Ran

    with (
        seams.replaced(runner, "forward", forward),
        seams.replaced(runner, "prefill_cuda_graph_runner", None),  # A replay calls no layer.
    ):
        for sample in samples:
            tokens = sample[: runner.max_total_num_tokens - 1]
            requests = benchmark.prepare_synthetic_inputs_for_latency_test(1, len(tokens), [tokens])
            try:
                with contextlib.suppress(_Ran):
                    benchmark.extend(requests, runner)
            finally:
                runner.req_to_token_pool.clear()
                runner.token_to_kv_pool_allocator.clear()
