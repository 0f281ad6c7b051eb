"""The report of what each active plugin did to the model, by the plugin's name."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

Report = dict[str, dict[str, Any]]


class Count(int):
    """A number in a plugin's report that adds up over pipeline stages."""


def add_shares(report: Report, model_bytes: int) -> Report:
    """For each plugin that holds weights: what part of the model's bytes those are."""
    for entry in report.values():
        if "weight_bytes" in entry:
            entry["weight_share"] = round(entry["weight_bytes"] / model_bytes, 4)
    return report


def join_stages(stages: Sequence[Report]) -> Report:
    """One report for all pipeline stages. Counts add up, and other values are the first stage's."""
    joined = {name: dict(entry) for name, entry in stages[0].items()}
    for name, total in joined.items():
        entries = [stage[name] for stage in stages if name in stage]
        for key, value in (item for entry in entries for item in entry.items()):
            if isinstance(value, Count) or key in ("layers", "weight_bytes"):
                # The sum is a plain int. msgspec, which SGLang uses, refuses subclasses of int.
                total[key] = sum(entry.get(key, 0) for entry in entries)
        for key in ("left_alone", "notes"):
            total[key] = dict(sum((Counter(entry[key]) for entry in entries), Counter[str]()))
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
