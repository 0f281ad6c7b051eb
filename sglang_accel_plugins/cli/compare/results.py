"""The figures of `compare`, as ratios to stock and as a table."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_accel_plugins.cli.terminal import printable

FORMAT = 1
Run = dict[str, Any]


class Figure(NamedTuple):
    label: tuple[str, str]
    value: float
    text: str


def costs(run: Run) -> dict[str, Figure]:
    """Times and sizes, by their keys in `ratios`."""
    figures: dict[str, Figure] = {}
    if "error" in run:
        return figures
    for kind, label in (("prefill", "prefill"), ("decode_step", "decode step")):
        for size, batch in run["batches"].items():
            time = batch[f"{kind}_ms"]["median"]
            figures[f"{kind}_{size}"] = Figure((label, f"batch {size}"), time, f"{time:.2f} ms")
    for kind, lines in (("weight", ("", "weights")), ("load_peak", ("peak while", "loading"))):
        if size := run[f"{kind}_bytes"]:
            figures[kind] = Figure(lines, size, f"{size / 2**20:,.0f} MiB")
    return figures


def accuracy(run: Run) -> dict[str, Figure]:
    known, figures = run.get("accuracy", {}), {}
    if "perplexity" in known:
        value = known["perplexity"]
        rise = f" ({known['perplexity_rise']:+.1%})" if known.get("perplexity_rise") else ""
        figures["perplexity"] = Figure(("", "perplexity"), value, f"{value:.2f}{rise}")
    if "top1_agreement" in known:
        value = known["top1_agreement"]
        figures["top1"] = Figure(("top-1", "agreement"), value, f"{value:.1%}")
    return figures


def ratios(run: Run, stock: Run, output_len: int) -> dict[str, float]:
    """`time` is that of whole requests, as a geometric mean over the batch sizes."""

    def time(of: Run) -> float:
        return statistics.geometric_mean(
            batch["prefill_ms"]["median"] + output_len * batch["decode_step_ms"]["median"]
            for batch in of["batches"].values()
        )

    own, theirs = costs(run), costs(stock)
    if not (own and theirs):
        return {}
    # A decode step is a difference of two timings, which noise can bring to zero.
    keys = [key for key in own if key in theirs and min(own[key].value, theirs[key].value) > 0]
    return {key: own[key].value / theirs[key].value for key in keys} | {
        "time": time(run) / time(stock)
    }


def columns(runs: Sequence[Run]) -> dict[str, list[Figure | None]]:
    """A column for each figure. A variant's costs are shown as ratios to stock's, if known."""
    rows = []
    for run in runs:
        row = costs(run)
        for key in row.keys() & run["ratios"].keys() if run is not runs[0] else ():
            row[key] = row[key]._replace(text=f"{run['ratios'][key]:.2f}x")
        rows.append(row | accuracy(run))
    return {key: [row.get(key) for row in rows] for row in rows for key in row}


def label_of(column: Sequence[Figure | None]) -> tuple[str, str]:
    return next(figure.label for figure in column if figure)


def title(run: Run) -> str:
    if "error" in run:
        return printable(f"{run['name']} failed: {run['error']}")
    unplugged = run["name"] != "stock" and not run["accel_plugins"]
    return printable(run["name"]) + " (no plugin is on)" * unplugged


def table(runs: Sequence[Run]) -> str:
    cells = [
        [*label_of(column), *(figure.text if figure else "-" for figure in column)]
        for column in columns(runs).values()
    ]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    rows = zip(*aligned, ["", "", *map(title, runs)], strict=True)
    lines = ["  ".join(row).rstrip() for row in rows]
    if any(run["ratios"] for run in runs[1:]):
        lines += ["", "Ratios are time or memory over stock's: less is better."]
    return "\n".join(lines).strip("\n")
