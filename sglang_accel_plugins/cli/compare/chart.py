"""The table of `compare` as an SVG bar chart, drawn without a plotting dependency."""

import textwrap
from collections.abc import Sequence
from xml.etree import ElementTree

from sglang_accel_plugins.cli.compare import results
from sglang_accel_plugins.cli.compare.results import Run
from sglang_accel_plugins.cli.terminal import printable

_MARGIN, _LINE, _CHARACTER, _PANEL, _BAR = 16, 22, 7.3, 150, 136
_ROW = 2 * _LINE + 12
_STOCK, _VARIANT, _BEST = "#c9ccd1", "#a9cbee", "#8fd6a4"


def draw(runs: Sequence[Run], heading: str, best: str | None) -> str:
    """A row of bars for each run, under its flags. Each column has a scale of its own, from 0."""
    columns = results.columns(runs)
    width = 2 * _MARGIN + max(len(columns), 5) * _PANEL
    top = _MARGIN + 3 * _LINE
    svg = ElementTree.Element(
        "svg",
        {"font-family": "monospace", "font-size": "12"},
        xmlns="http://www.w3.org/2000/svg",
        width=str(width),
        height=str(top + len(runs) * _ROW + _MARGIN),
    )
    ElementTree.SubElement(svg, "rect", width="100%", height="100%", fill="white")

    def write(x: float, y: float, text: str, weight: str = "normal") -> None:
        place = {"x": str(x), "y": str(y + 15), "font-weight": weight}
        fitting = textwrap.wrap(text, int((width - x) / _CHARACTER), max_lines=1)
        ElementTree.SubElement(svg, "text", place).text = "".join(fitting)

    write(_MARGIN, _MARGIN, printable(heading), "bold")
    for row, run in enumerate(runs):
        chosen = "Best choice: " * (run["name"] == best)
        write(_MARGIN, top + row * _ROW, chosen + results.title(run))
    for number, column in enumerate(columns.values()):
        x = _MARGIN + number * _PANEL
        write(x, top - 1.5 * _LINE, " ".join(results.label_of(column)).strip(), "bold")
        largest = max(figure.value for figure in column if figure)
        for row, (run, figure) in enumerate(zip(runs, column, strict=True)):
            if figure:
                y = top + row * _ROW + _LINE
                length = _BAR * figure.value / largest if figure.value > 0 else 0
                colour = _BEST if run["name"] == best else _VARIANT if row else _STOCK
                box = {"x": str(x), "y": str(y), "width": f"{length:.1f}", "height": str(_LINE)}
                ElementTree.SubElement(svg, "rect", box, fill=colour)
                write(x + 4, y, figure.text)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"
