"""The figures of `compare`, as ratios to stock and as a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_accel_plugins.cli.terminal import printable

FORMAT = 1
Run = dict[str, Any]


class _Figure(NamedTuple):
    label: str
    value: float
    text: str


def _figures(run: Run) -> dict[str, _Figure]:
    figures: dict[str, _Figure] = {}
    if "error" in run:
        return figures
    for kind, label in (("prefill", "prefill"), ("decode_step", "decode step")):
        for size, batch in run["batches"].items():
            time = batch[f"{kind}_ms"]["median"]
            figures[f"{kind}_{size}"] = _Figure(f"{label}, batch {size}", time, f"{time:.2f} ms")
    for kind, label in (("weight", "weights"), ("load_peak", "peak while loading")):
        if size := run[f"{kind}_bytes"]:
            figures[kind] = _Figure(label, size, f"{size / 2**20:,.0f} MiB")
    return figures


def add_ratios(runs: Sequence[Run]) -> None:
    """Give each run its figures divided by those of the first, which is stock."""
    stock = _figures(runs[0])
    for run in runs:
        own = _figures(run)
        run["ratios"] = {key: own[key].value / stock[key].value for key in stock if key in own}


def table(runs: Sequence[Run]) -> str:
    """A column for each run, and under it what each variant was."""
    if "error" in runs[0]:
        return printable(f"stock failed: {runs[0]['error']}")
    titles = ["stock", *(f"variant {number}" for number in range(1, len(runs)))]
    rows = [["", *titles]]
    for key, figure in _figures(runs[0]).items():
        cells = [
            f"{_figures(run)[key].text} ({run['ratios'][key]:.2f}x)"
            if key in run["ratios"]
            else "-"
            for run in runs[1:]
        ]
        rows.append([figure.label, figure.text, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "   ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in rows
    ]
    lines += ["", "Ratios are time or memory over stock's: less is better."]
    for title, run in zip(titles[1:], runs[1:], strict=True):
        active = ", ".join(run.get("accel_plugins", ())) or "none"
        lines.append(printable(f"{title}: {run['name']} (plugins: {active})"))
        if "error" in run:
            lines.append(printable(f"{title} failed: {run['error']}"))
    return "\n".join(lines)
