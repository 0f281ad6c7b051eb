"""The best of `compare`'s runs within an accuracy budget."""

import math
from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.cli.compare.results import Run

_COSTS = {"speed": ("time", "time"), "memory": ("weight", "weight memory")}
PREFERENCES = tuple(_COSTS)
_TIE = 1.02
"""Runs within this ratio are tied, and the one with the best top-1 agreement wins."""


def choose(runs: Sequence[Run], prefer: str, budget: float) -> dict[str, Any]:
    """`budget` is how many percent the perplexity may rise. The first run is stock."""
    choice: dict[str, Any] = {"prefer": prefer, "accuracy_budget": budget}
    choice |= dict.fromkeys(("name", "command", "nearest_miss"))
    stock = runs[0]
    if "error" in stock:
        return choice | {"reason": "No choice is made, since stock failed."}
    if "accuracy" not in stock:
        return choice | {"reason": "No choice is made: accuracy needs weights and a tokenizer."}

    key, cost = _COSTS[prefer]

    def figures(run: Run) -> str:
        return f"{run['ratios'][key]:.2f}x stock's {cost}, and {_rise(run):+.1f}% perplexity"

    scored = [run for run in runs if math.isfinite(_rise(run))]
    allowed = [run for run in scored if _rise(run) <= budget]
    least = min(run["ratios"][key] for run in allowed)
    equals = [run for run in allowed if run["ratios"][key] <= _TIE * least]
    best = max(equals, key=lambda run: run["accuracy"]["top1_agreement"])
    misses = [
        run
        for run in scored
        if _rise(run) > budget and _TIE * run["ratios"][key] < best["ratios"][key]
    ]
    if best is not stock:
        outcome = figures(best)
    elif misses:
        outcome = "stock, since each variant that gains more than 2% is over that budget"
    elif len(scored) > 1:
        outcome = "stock, since no variant that was measured gains more than 2%"
    else:
        outcome = "stock, since no variant could be measured"
    sentences = [f"Best for {prefer} within {budget:g}% of stock's perplexity: {outcome}."]
    if nearest := min(misses, key=_rise, default=None):
        sentences.append(f"The nearest miss is {nearest['name']}: {figures(nearest)}.")
    if failed := sum("error" in run for run in runs):
        sentences.append(f"{failed} of {len(runs) - 1} variants failed.")
    if unscored := len(runs) - len(scored) - failed:
        sentences.append(
            f"{unscored} did not score the same tokens as stock, and cannot be chosen."
        )
    return choice | {
        "name": best["name"],
        "command": best["command"],
        "reason": " ".join(sentences),
        "nearest_miss": nearest and nearest["name"],
    }


def _rise(run: Run) -> float:
    """The perplexity's rise over stock's, in percent. Infinite if they cannot be compared."""
    return 100 * float(run.get("accuracy", {}).get("perplexity_rise", "inf"))
