"""Choose, for each size of prefill, the fastest way to overlap that is right."""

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
"""Seconds at the ends of a span, where padding costs the most and the least. None is the host."""


class Plan(OverlapPlan):
    def __init__(
        self,
        model: ParallelModel,
        by_span: Mapping[Span, Chunked | None],
        beyond: Chunked | None,
        dropped: Mapping[str, str],
    ) -> None:
        self._by_span, self._beyond = by_span, beyond
        named = {f"{first}-{last}": way for (first, last), way in by_span.items()}
        named["more"] = beyond
        self.used = {way for way in named.values() if way}
        self.backend = "+".join(sorted({way.backend for way in self.used})) or "none"
        self.layers = sum(map(len, model.blocks)) if self.used else 0
        details: dict[str, Any] = {
            "tokens": {name: way.label if way else "off" for name, way in named.items()},
            "not_used": dict(dropped),
        }
        for way in self.used:
            if isinstance(way, Userbuffers):
                details |= {"te_layers": way.layers, "te_buffer_bytes": way.buffer_bytes}
        if self.used and model.device.type == "cuda":
            details["caution"] = f"the {self.backend} backend has not been run on several GPUs"
        self.details = details

    def choose(self, tokens: int) -> Overlap | None:
        for (first, last), way in self._by_span.items():
            if tokens <= last:
                return way if tokens >= first else None
        return self._beyond


def make_plan(model: ParallelModel, backend: str, min_tokens: int) -> Plan:
    sizes = buckets.sizes(min_tokens, model.most_tokens, model.group.size())
    spans, ranks, check = buckets.spans(sizes, min_tokens), Ranks(model.cpu_group), SelfCheck(model)
    ways = [way for way in candidates(model, sizes) if backend in ("auto", way.backend)]

    dropped = {way.label: fault for way in ways if (fault := _fault(way, ranks, check, spans))}
    right = [way for way in ways if way.label not in dropped]
    if not right:
        causes = "; ".join(f"{label}: {fault}" for label, fault in dropped.items())
        raise AccelError(f"--te-backend {backend} failed its self-check. {causes}")

    by_span, slower = {}, []
    for span in spans:
        ends = sorted(set(span))
        times = {w: [_seconds(w, ranks, check, tokens) for tokens in ends] for w in [*right, None]}
        # A backend that was named is used, however it compares with the host.
        rivals = {way: seconds for way, seconds in times.items() if way or backend == "auto"}
        by_span[span] = way = fastest(rivals)
        slower += [
            f"{own * 1e3:.2f} ms against {hosts * 1e3:.2f} at {tokens} tokens"
            for tokens, own, hosts in zip(ends, times[way], times[None], strict=True)
            if own > hosts
        ]
    # Only chunks need no memory that was set aside for a size.
    beyond = fastest({w: seconds for w, seconds in rivals.items() if not w or type(w) is Chunked})

    plan = Plan(model, by_span, beyond, dropped)
    for way in right:
        if way not in plan.used:
            way.release()
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
    if model.group.rank() == 0:
        _explain(plan.details, backend, slower)
    return plan


def candidates(model: ParallelModel, sizes: Sequence[int]) -> list[Chunked]:
    chunked = [Chunked(model, 2), Chunked(model, 4)]
    if model.device.type != "cuda":
        return chunked
    return [*chunked, Symmetric(model), Userbuffers(model, sizes)]


def fastest(times: Times) -> Chunked | None:
    """Of the ways that beat the host at both ends, if the host is among them."""
    host = times.get(None)
    winners = [
        way
        for way, seconds in times.items()
        if way and (host is None or all(a < b for a, b in zip(seconds, host, strict=True)))
    ]
    return min(winners, key=lambda way: sum(times[way]), default=None)


def _fault(way: Chunked, ranks: Ranks, check: SelfCheck, spans: Sequence[Span]) -> str | None:
    what = f"The self-check of te-overlap ({way.label})"
    compare = functools.partial(check.fault, way, [tokens for span in spans for tokens in span])
    if obstacle := ranks.ask_each(way.obstacle):
        return obstacle
    if fault := ranks.attempt(what, way.set_up) or ranks.attempt(what, compare):
        way.release()
    return fault


def _seconds(way: Chunked | None, ranks: Ranks, check: SelfCheck, tokens: int) -> float:
    """The slowest rank's, so that all choose alike."""
    return float(max(ranks.exchange(check.seconds(way, tokens))))


def _explain(details: Mapping[str, Any], backend: str, slower: Sequence[str]) -> None:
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
