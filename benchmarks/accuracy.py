"""Score a text in the real engine: accuracy.py "SHARED FLAGS" "FLAGS OF ONE" "FLAGS OF ANOTHER" ...

Prints each one's perplexity, and the mean distance of its log-probabilities from the first one's.
"""

import shlex
import statistics
import sys
from pydoc_data.topics import topics

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.cli.compare import accuracy
from sglang_accel_plugins.host import engine

TOPICS = [topics[key] for key in sorted(topics) if len(topics[key]) > 3000][:8]


def main(shared, *variants):
    first = None
    for variant in variants:
        with engine.running(host_flags.prepare(shlex.split(f"{shared} {variant}"))) as running:
            encode = running.tokenizer_manager.tokenizer.encode
            scores = accuracy.score(running, [encode(topic)[:256] for topic in TOPICS])
        first = first or scores.logprobs
        distance = statistics.mean(abs(a - b) for a, b in zip(scores.logprobs, first, strict=True))
        perplexity = accuracy.perplexity(scores)
        print(f"{variant}: perplexity {perplexity:.2f}, distance {distance:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
