"""Validate and time the overlap candidates, and choose the fastest for each size of prefill."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sglang_accel_plugins import AccelError, Overlap, OverlapPlan, ParallelModel
from sglang_accel_plugins.te_overlap import buckets
from sglang_accel_plugins.te_overlap.agreement import Ranks
from sglang_accel_plugins.te_overlap.collectives import Chunked, Symmetric
from sglang_accel_plugins.te_overlap.self_check import SelfCheck
from sglang_accel_plugins.te_overlap.userbuffers import Userbuffers

logger = logging.getLogger(__name__)

Span = tuple[int, int]
Times = Mapping[Chunked | None, Sequence[float]]
"""Each candidate's seconds at a bucket's first and last token count. None is stock SGLang."""


class Plan(OverlapPlan):
    def __init__(
        self,
        model: ParallelModel,
        by_span: Mapping[Span, Chunked | None],
        beyond: Chunked | None,
        dropped: Mapping[str, str],
    ) -> None:
        self._by_span, self._beyond = by_span, beyond
        named = {f"{first}-{last}": c for (first, last), c in by_span.items()}
        named["more"] = beyond
        self.used = {overlap for overlap in named.values() if overlap}
        self.backend = "+".join(sorted({overlap.backend for overlap in self.used})) or "none"
        self.layers = sum(map(len, model.blocks)) if self.used else 0
        self.details: dict[str, Any] = {
            "tokens": {name: c.label if c else "off" for name, c in named.items()},
            "not_used": dict(dropped),
        }
        for overlap in self.used:
            if isinstance(overlap, Userbuffers):
                self.details.update(te_layers=overlap.layers, te_buffer_bytes=overlap.buffer_bytes)

    def choose(self, tokens: int) -> Overlap | None:
        for (first, last), overlap in self._by_span.items():
            if tokens <= last:
                return overlap if tokens >= first else None
        return self._beyond


def make_plan(model: ParallelModel, backend: str, min_tokens: int) -> Plan:
    sizes = buckets.sizes(min_tokens, model.most_tokens, model.group.size())
    spans, ranks, check = buckets.spans(sizes, min_tokens), Ranks(model.cpu_group), SelfCheck(model)
    offered = [c for c in candidates(model, sizes) if backend in ("auto", c.backend)]

    dropped = {c.label: fault for c in offered if (fault := _validate(c, ranks, check, spans))}
    valid = [c for c in offered if c.label not in dropped]
    if not valid:
        causes = "; ".join(f"{label}: {fault}" for label, fault in dropped.items())
        raise AccelError(f"--te-backend {backend} failed its self-check. {causes}")

    by_span, slower = {}, []
    for span in spans:
        ends = sorted(set(span))
        times = {c: [_seconds(c, ranks, check, tokens) for tokens in ends] for c in [*valid, None]}
        # A backend that the user named is used even if stock SGLang is faster.
        eligible = {c: seconds for c, seconds in times.items() if c or backend == "auto"}
        by_span[span] = overlap = fastest(eligible)
        slower += [
            f"{own * 1e3:.2f} ms against {stock * 1e3:.2f} at {tokens} tokens"
            for tokens, own, stock in zip(ends, times[overlap], times[None], strict=True)
            if own > stock
        ]
    # Above the largest bucket only `Chunked` can run, since it needs no preallocated buffers.
    beyond = fastest({c: seconds for c, seconds in eligible.items() if not c or type(c) is Chunked})

    plan = Plan(model, by_span, beyond, dropped)
    for overlap in valid:
        if overlap not in plan.used:
            overlap.release()
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
    if model.group.rank() == 0:
        _log_plan(plan.details, backend, slower)
    return plan


def candidates(model: ParallelModel, sizes: Sequence[int]) -> list[Chunked]:
    chunked = [Chunked(model, 2), Chunked(model, 4)]
    if model.device.type != "cuda":
        return chunked
    return [*chunked, Symmetric(model), Userbuffers(model, sizes)]


def fastest(times: Times) -> Chunked | None:
    """The fastest candidate. If stock is in `times`, a candidate must beat it at every count."""
    stock = times.get(None)
    winners = [
        overlap
        for overlap, seconds in times.items()
        if overlap and (stock is None or all(a < b for a, b in zip(seconds, stock, strict=True)))
    ]
    return min(winners, key=lambda overlap: sum(times[overlap]), default=None)


def _validate(overlap: Chunked, ranks: Ranks, check: SelfCheck, spans: list[Span]) -> str | None:
    what = f"The self-check of te-overlap ({overlap.label})"
    compare = functools.partial(check.fault, overlap, [tokens for span in spans for tokens in span])
    if obstacle := ranks.ask_each(overlap.obstacle):
        return obstacle
    if fault := ranks.attempt(what, overlap.set_up) or ranks.attempt(what, compare):
        overlap.release()
    return fault


def _seconds(overlap: Chunked | None, ranks: Ranks, check: SelfCheck, tokens: int) -> float:
    """The slowest rank's time, so that all ranks make the same choice."""
    return float(max(ranks.exchange(check.seconds(overlap, tokens))))


def _log_plan(details: Mapping[str, Any], backend: str, slower: Sequence[str]) -> None:
    for label, fault in details["not_used"].items():
        logger.warning("te-overlap does not use %s: %s", label, fault)
    tokens = details["tokens"]
    logger.info("te-overlap, by a prefill's tokens: %s", tokens)
    if backend == "auto" and (off := [name for name, label in tokens.items() if label == "off"]):
        logger.warning(
            "te-overlap is off for prefills of %s tokens, where SGLang's own path was faster.",
            ", ".join(off),
        )
    if slower:
        logger.warning(
            "--te-backend %s is used, but the self-check timed it as slower than SGLang's own "
            "path: %s. With --te-backend auto, such sizes are left to SGLang.",
            backend,
            "; ".join(slower),
        )
