"""The report of what each active plugin did to the model, by the plugin's name."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

Report = dict[str, dict[str, Any]]
_COUNTS = {
    *("layers", "norms", "activations", "weight_bytes"),
    *("fp8_prefill", "fused_norms", "fused_activations", "kv_scales", "decoded"),
}


def add_shares(report: Report, model_bytes: int) -> Report:
    """For each plugin that holds weights: what part of the model's bytes those are."""
    for entry in report.values():
        if "weight_bytes" in entry:
            entry["weight_share"] = round(entry["weight_bytes"] / model_bytes, 4)
    return report


def join_stages(stages: Sequence[Report]) -> Report:
    """One report for a model whose layers are spread over pipeline stages."""
    joined = {name: dict(entry) for name, entry in stages[0].items()}
    for stage in stages[1:]:
        for name, entry in stage.items():
            for key in entry.keys() & _COUNTS:
                joined[name][key] += entry[key]
            for key in ("left_alone", "notes"):
                joined[name][key] = dict(Counter(joined[name][key]) + Counter(entry[key]))
    return joined


def describe(report: Report) -> list[str]:
    """One line for each plugin."""
    lines = []
    for name, entry in report.items():
        facts = [f"{key}={value}" for key, value in entry.items() if not isinstance(value, dict)]
        parts = [" ".join(facts)]
        parts += [f"{count} with {note}" for note, count in entry["notes"].items()]
        parts += [f"{count} left alone: {why}" for why, count in entry["left_alone"].items()]
        lines.append(f"accel plugin {name}: {'; '.join(parts)}")
    return lines
