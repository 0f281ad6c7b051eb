"""The best of `compare`'s runs within an accuracy budget."""

from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.cli.results import Run

_COSTS = {"speed": ("time", "time"), "memory": ("weight", "weight memory")}
PREFERENCES = tuple(_COSTS)
_TIE = 1.02
"""Runs this close count as equal: the one that agrees most with stock wins then."""


def choose(runs: Sequence[Run], prefer: str, budget: float) -> dict[str, Any]:
    """`budget` is how many percent the perplexity may rise. The first run is stock."""
    choice = {"prefer": prefer, "accuracy_budget": budget, "name": None, "command": None}
    stock = runs[0]
    if "error" in stock:
        return choice | {"reason": "No choice is made, since stock failed."}
    if "accuracy" not in stock:
        return choice | {"reason": "No choice is made: accuracy needs weights and a tokenizer."}

    def rise(run: Run) -> float:
        return 100 * float(run.get("accuracy", {}).get("perplexity_rise", "inf"))

    key, cost = _COSTS[prefer]
    allowed = [run for run in runs if rise(run) <= budget]
    least = min(run["ratios"][key] for run in allowed)
    equals = [run for run in allowed if run["ratios"][key] <= _TIE * least]
    best = max(equals, key=lambda run: run["accuracy"]["top1_agreement"])
    outcome = (
        "stock, since no variant gains more than 2%"
        if best is stock
        else f"{best['ratios'][key]:.2f}x stock's {cost}, and {rise(best):+.1f}% perplexity"
    )
    reason = f"Best for {prefer} within {budget:g}% of stock's perplexity: {outcome}."
    return choice | {"name": best["name"], "command": best["command"], "reason": reason}
