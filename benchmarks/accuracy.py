"""Score a text in the real engine: accuracy.py "SHARED FLAGS" "FLAGS OF ONE" "FLAGS OF ANOTHER" ...

Prints each one's perplexity, and the mean distance of its log-probabilities from the first one's.
"""

import math
import shlex
import statistics
import sys
from pydoc_data.topics import topics

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.host import engine

TEXTS = [topics[key] for key in sorted(topics) if len(topics[key]) > 3000][:8]


def scores(flags: str) -> list[float]:
    with engine.running(host_flags.prepare(shlex.split(flags))) as running:
        answers = running.generate(
            input_ids=[running.tokenizer_manager.tokenizer.encode(text)[:256] for text in TEXTS],
            sampling_params={"max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=0,
        )
    return [token[0] for a in answers for token in a["meta_info"]["input_token_logprobs"][1:]]


def main(shared, *variants):
    first = None
    for variant in variants:
        own = scores(f"{shared} {variant}")
        first = first or own
        distance = statistics.mean(abs(a - b) for a, b in zip(own, first, strict=True))
        perplexity = math.exp(-statistics.mean(own))
        print(f"{variant}: perplexity {perplexity:.2f}, distance {distance:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
