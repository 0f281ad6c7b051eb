"""Publish a rank's report on `/metrics`, where SGLang merges the gauges of all its processes."""

from sglang_accel_plugins.core.report import Report
from sglang_accel_plugins.host import seams


def publish(report: Report, model_bytes: int) -> None:
    from prometheus_client import Gauge  # Only after SGLang has set PROMETHEUS_MULTIPROC_DIR.

    place = seams.PARALLEL.get()()
    rank = {name: getattr(place, name) or 0 for name in ("dp_rank", "pp_rank", "tp_rank")}

    def record(name: str, meaning: str, value: int, **labels: str) -> None:
        names = [*labels, *rank]
        gauge = Gauge(
            f"sglang_accel:{name}", meaning, names, multiprocess_mode="mostrecent", registry=None
        )
        gauge.labels(**labels, **rank).set(value)

    if report:
        record("model_weight_bytes", "All weights of the model on this rank.", model_bytes)
    for plugin, entry in report.items():
        record(
            "plugin_active", "1 for each active plugin.", 1, plugin=plugin, backend=entry["backend"]
        )
        record("plugin_layers", "Layers that a plugin computes.", entry["layers"], plugin=plugin)
        held = entry.get("weight_bytes", 0)
        record("plugin_weight_bytes", "Weights that a plugin holds.", held, plugin=plugin)
