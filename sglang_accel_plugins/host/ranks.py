"""Carry each rank's report to the launcher, which checks them all and publishes one."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang_accel_plugins.core import manager
from sglang_accel_plugins.core.report import add_shares, join_stages
from sglang_accel_plugins.host import flags, metrics, seams
from sglang_accel_plugins.host.loading.load import Load

logger = logging.getLogger(__name__)

Info = dict[str, Any]
_RANKS = "accel_ranks"


def install() -> None:
    seams.RANK_READY.wrap(_rank_ready)
    seams.RANK_STATE.wrap(_rank_state)
    seams.REPLICAS_STARTED.wrap(_replicas_started)
    seams.REPLICAS_READY.wrap(_replicas_ready)
    seams.ALL_READY.wrap(_all_ready)


def _ranks_in(infos: list[Info]) -> list[Info]:
    """A rank that never loaded this package counts as one that applied nothing."""
    return [rank for info in infos for rank in info.pop(_RANKS, [{"plugins": {}}])]


def _rank_ready(original: Callable[[Any], Info], scheduler: Any) -> Info:
    info = original(scheduler)
    if load := Load.finished:
        stage = seams.PARALLEL.get()().pp_rank
        info[_RANKS] = [{"plugins": load.report, "memory": load.memory, "stage": stage}]
        if seams.RESOLVED_ARGS.get()(scheduler.server_args).enable_metrics:
            metrics.publish(load.report, load.memory["weight_bytes"])
        if load.overlapped:
            load.overlapped.reset_counters()  # Drop the counts from CUDA graph capture.
    return info


def _rank_state(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    answer = original(scheduler, request)
    if decoder := Load.finished and Load.finished.overlapped:
        answer.internal_state["accel_counters"] = {decoder.plugin: decoder.counters()}
    return answer


def _replicas_started(original: Callable[..., None], controller: Any, infos: list[Info]) -> None:
    """Keep the ranks' reports, since the data-parallel controller drops unknown keys."""
    vars(controller).setdefault(_RANKS, []).extend(_ranks_in(infos))
    original(controller, infos)


def _replicas_ready(original: Callable[[Any], Info], controller: Any) -> Info:
    return original(controller) | {_RANKS: vars(controller).get(_RANKS, [])}


def _all_ready(original: Callable[..., list[Info]], *arguments: Any, **keywords: Any) -> list[Info]:
    infos = original(*arguments, **keywords)
    ranks = _ranks_in(infos)
    settings = flags.settings_of(seams.CURRENT_ARGS.get()())
    for plugin in manager.installed().select(settings):
        if silent := sum(plugin.name not in rank["plugins"] for rank in ranks):
            logger.error(
                "%d of %d ranks started without the %s plugin. The log above says why SGLang "
                "could not load sglang-accel-plugins there.",
                silent,
                len(ranks),
                plugin.name,
            )
            # As SGLang does when a rank fails. An exception would leave a half-built engine,
            # whose sockets keep the process from ever exiting.
            seams.END_ENGINE.get()(os.getpid())
    if stages := {rank["stage"]: rank for rank in reversed(ranks) if "stage" in rank}:
        model_bytes = sum(rank["memory"]["weight_bytes"] for rank in stages.values())
        report = join_stages([stages[stage]["plugins"] for stage in sorted(stages)])
        add_shares(report, model_bytes)
        infos[0]["accel_plugins"] = {n: e | {"ranks": len(ranks)} for n, e in report.items()}
        infos[0]["accel_memory"] = stages[min(stages)]["memory"]
    return infos
