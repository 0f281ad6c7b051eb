"""An engine's perplexity on a text, and its agreement with stock SGLang."""

import filecmp
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.quant.algorithms import text_samples

SCORING_TEXT = Path(__file__).with_name("scoring.txt")
"""The default text. It must share nothing with a calibration text."""
SAMPLE_LENGTH = MIN_TOKENS = 256
TOO_LITTLE = "There is too little text"
_BATCH_SIZE = 8
"""Large enough to reach the paths for large prefills, such as FP8 prefill and overlap."""


class Scores(NamedTuple):
    """Each list has an entry for every token except the first of a sample."""

    tokens: list[int]
    logprobs: list[float]
    likeliest: list[int]


def read_text(file: Path | None, count: int) -> list[text_samples.Passage]:
    text = text_samples.read(file or SCORING_TEXT, count, SAMPLE_LENGTH)
    if all(isinstance(each.content, str) for each in text):  # No token is shorter than a byte.
        _check_enough(sum(len(str(each.content).encode(errors="replace")) for each in text))
    return text


def check_unseen(file: Path | None, calibration: str | None) -> None:
    seen = Path(calibration or "").expanduser()
    if seen.is_file() and filecmp.cmp(file or SCORING_TEXT, seen, shallow=False):
        raise AccelError(
            f"{calibration} would be both calibrated on and scored, which flatters the result. "
            "Give --text another file."
        )


def _check_enough(tokens: int) -> None:
    if tokens < MIN_TOKENS:
        raise AccelError(
            f"{TOO_LITTLE}: at most {tokens} tokens would be scored, and a choice needs "
            f"{MIN_TOKENS}. Use a longer --text, or more --samples."
        )


def tokenize(
    text: Sequence[text_samples.Passage], tokenizer: Any, count: int, max_length: int
) -> list[list[int]]:
    samples = text_samples.tokenize(text, tokenizer, count, min(SAMPLE_LENGTH, max_length))
    _check_enough(sum(len(sample) - 1 for sample in samples))
    return [sample for sample in samples if len(sample) > 1]


def score(running: Any, samples: Sequence[list[int]]) -> Scores:
    scores = Scores([], [], [])
    for first in range(0, len(samples), _BATCH_SIZE):
        answers = running.generate(
            input_ids=samples[first : first + _BATCH_SIZE],
            sampling_params={"temperature": 0, "max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=1,
        )
        for facts in (answer["meta_info"] for answer in answers):
            given, best = facts["input_token_logprobs"][1:], facts["input_top_logprobs"][1:]
            for (logprob, token, _), [(_, likeliest, _)] in zip(given, best, strict=True):
                scores.tokens.append(token)
                scores.logprobs.append(logprob)
                scores.likeliest.append(likeliest)
    if not all(logprob is not None and math.isfinite(logprob) for logprob in scores.logprobs):
        raise AccelError("The engine scores the text with NaN or infinite values.")
    return scores


def summarize(own: Scores, stock: Scores | None) -> dict[str, float]:
    """Compares with `stock` only if both scored the same tokens, as with the same tokenizer."""
    figures = {"tokens": len(own.tokens), "perplexity": perplexity(own)}
    if stock is None or stock.tokens != own.tokens:
        return figures
    pairs = zip(own.likeliest, stock.likeliest, strict=True)
    return figures | {
        "perplexity_rise": perplexity(own) / perplexity(stock) - 1,
        "top1_agreement": statistics.fmean(ours == theirs for ours, theirs in pairs),
    }


def perplexity(scores: Scores) -> float:
    return math.exp(min(-statistics.fmean(scores.logprobs), 700))  # Past that, a float overflows.
