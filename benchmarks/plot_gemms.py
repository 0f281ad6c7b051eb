"""Plot and summarize what wna16_gemms.py measured: plot_gemms.py FILE.json FILE.svg

It needs matplotlib, and no GPU.
"""

import itertools
import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

STYLES = {
    "hardware's limit, 16 bits": {"color": "#bbbbbb", "linestyle": "--"},
    "hardware's limit, FP8": {"color": "#bbbbbb", "linestyle": ":"},
    "tinygemm": {"color": "#cc79a7"},
    "gemlite": {"color": "#e69f00"},
    "Humming": {"color": "#009e73"},
    "fp16": {"color": "#000000"},
    "ours, FP8 prefill": {"color": "#d55e00", "linewidth": 1.8},
    "ours": {"color": "#0072b2", "linewidth": 1.8},
}
BYTES_PER_WEIGHT = 0.5 + 4 / 64
TABLE_TOKENS = (1, 32, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025, 8192)


def limits(run, layer):
    """The roofline: the time to move each byte once or to do the arithmetic, if that is longer."""
    n, k = layer["shape"]
    written = n // 2 if layer["layer"] == "gate and up" else n

    def microseconds(tokens, speed):
        moved = n * k * BYTES_PER_WEIGHT + 2 * tokens * (k + written)
        operations = 2 * tokens * n * k / speed
        return max(moved / run["bytes_per_us"], operations / run["operations_per_us"])

    return {
        f"hardware's limit, {name}": [microseconds(tokens, speed) for tokens in run["rows"]]
        for name, speed in (("16 bits", 1), ("FP8", 2))
    }


def draw(run, file):
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    pyplot.rcParams["lines.linewidth"] = 1
    models = len({layer["model"] for layer in run["layers"]})
    size = (14, 1 + 3 * models)
    figure, panels = pyplot.subplots(models, 4, figsize=size, sharex=True, layout="constrained")
    for panel, layer in zip(panels.flat, run["layers"], strict=False):
        times = layer["us"] | limits(run, layer)
        for name, style in STYLES.items():
            panel.loglog(run["rows"], times[name], label=name, **style)
        panel.set_title("{}: {}, {}x{}".format(layer["model"], layer["layer"], *layer["shape"]))
        panel.set(xlim=(1, run["rows"][-1]), xticks=[1, 8, 32, 128, 512, 2048, 8192])
        panel.set_ylim(top=2 * times["fp16"][-1])
        panel.minorticks_off()
        panel.grid(color="#eeeeee")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    figure.supxlabel("Tokens")
    figure.supylabel(f"µs on an {run['gpu']}")
    lines, labels = panel.get_legend_handles_labels()
    figure.legend(lines[::-1], labels[::-1], loc="outside upper center", ncols=len(STYLES))
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def whole_layer(gemms):
    return {
        name: [sum(times) for times in zip(*(gemm[name] for gemm in gemms), strict=True)]
        for name in gemms[0]
    }


def summarize(run):
    """The first model's whole layer, and each model's worst cases."""
    models, tokens = {}, run["rows"]
    for layer in run["layers"]:
        models.setdefault(layer["model"], []).append(layer["us"])
    first = whole_layer(next(iter(models.values())))
    print("| Tokens |", " | ".join(first), "|")
    print("|--:|" + "--:|" * len(first))
    for count in TABLE_TOKENS:
        times = (own[tokens.index(count)] for own in first.values())
        print(f"| {count:,} |", " | ".join(f"{time:,.0f}" for time in times), "|")
    neighbours = [at for at, (a, b) in enumerate(itertools.pairwise(tokens)) if b == a + 1]

    def step(times, name):
        return max(times[name][at + 1] / times[name][at] for at in neighbours)

    def over_fp16(times, name):
        return max(a / b for a, b in zip(times[name], times["fp16"], strict=True))

    for title, worst in {"Cost of one more token": step, "Time over fp16's": over_fp16}.items():
        print(f"\n| {title} |", " | ".join(first), "|")
        print("|---|" + "--:|" * len(first))
        for model, gemms in models.items():
            whole = whole_layer(gemms)
            pairs = ((worst(whole, name), max(worst(p, name) for p in gemms)) for name in first)
            print(f"| {model} |", " | ".join(f"{a:.2f} ({b:.2f})" for a, b in pairs), "|")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    measured = json.loads(Path(sys.argv[1]).read_text())
    draw(measured, sys.argv[2])
    summarize(measured)
