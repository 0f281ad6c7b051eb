"""Find the best accelerator for a model on this GPU: measure speed, memory and accuracy."""

import argparse
import datetime
import math
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sglang_accel_plugins.cli import host_flags, isolated
from sglang_accel_plugins.cli.compare import accuracy, chart, choice, measure, results, variants
from sglang_accel_plugins.cli.terminal import printable, say
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.settings import flag_of
from sglang_accel_plugins.utils.files import write_json, write_text
from sglang_accel_plugins.utils.versions import installed_versions

_FLAGS = ("--log-level", "warning", "--disable-radix-cache")
_LIBRARIES = (
    "sglang-accel-plugins",
    "sglang",
    "torch",
    "triton",
    "gemlite",
    "torchao",
    "flashinfer-python",
    "transformer-engine",
)
# For each size: what it counts, its default on a GPU, and its default in a dry run.
_SIZES: dict[str, tuple[str, Any, Any]] = {
    "batch_size": ("requests that run at once", [1, 32], [1]),
    "input_len": ("random prompt tokens in each", 1024, 32),
    "output_len": ("decode steps", 128, 4),
    "repeats": ("timings of each kind, after a warm-up", 5, 1),
    "samples": (f"pieces of the text to score, of up to {accuracy.SAMPLE_LENGTH} tokens", 32, 8),
}
_DRY_RUN_NOTICE = (
    "This was a dry run, so its times say nothing about a GPU. Weights are counted in the model's "
    "own type."
)


def main(arguments: Sequence[str]) -> int:
    options, shared = host_flags.parse(new_parser(), _attach_variants(arguments))
    json_file, chart_file = _files(options)
    device = host_flags.device_for(shared)
    dry = device == "cpu"
    defaults = {name: few if dry else many for name, (_, many, few) in _SIZES.items()}
    workload = measure.Workload(*(getattr(options, key) or size for key, size in defaults.items()))
    text = accuracy.read_text(options.text, workload.samples)
    prefer = options.prefer or ("memory" if dry else "speed")
    planned = variants.plan(shared, options.variant or (), options.baseline, device)
    for variant in planned:
        accuracy.check_unseen(options.text, host_flags.peek(variant.flags).calibration)

    model, runs, stock_scores = host_flags.peek(shared).model_path, [], None
    document = {
        "format": results.FORMAT,
        "date": datetime.date.today().isoformat(),
        "model": model,
        "text": str(options.text) if options.text else None,
        "versions": installed_versions(*_LIBRARIES),
        "workload": asdict(workload),
    }
    logs = json_file.with_name(f"{json_file.stem}-logs")
    say(f"{'This is a dry run on the CPU. ' * dry}The engines' logs go to {logs}.")
    for number, variant in enumerate(planned, 1):
        flags = [*_FLAGS, *variant.flags]
        run: results.Run = {
            "name": variant.name,
            "flags": flags,
            "command": _command(variant.serving, dry),
            "log": str(log := logs / f"{number}.log"),
        }
        run |= _measure(f"[{number}/{len(planned)}] {variant.name}", log, flags, workload, text)
        if number == 1 and run.get("error", "").startswith(accuracy.TOO_LITTLE):
            raise AccelError(run["error"])
        runs.append(run)
        if scores := run.pop("scores", None):
            stock_scores = scores if number == 1 else stock_scores
            run["accuracy"] = accuracy.summarize(scores, stock_scores)
        run["ratios"] = results.ratios(run, runs[0], workload.output_len)

        # Written after each run, so that an interruption loses only the current one.
        best = choice.choose(runs, prefer, options.accuracy_budget)
        gpu = next((each["gpu"] for each in runs if "gpu" in each), None)
        state = {"gpu": gpu, "complete": number == len(planned), "runs": runs, "choice": best}
        heading = f"{model} on {gpu or 'the CPU'}: less is better, but for the agreement"
        try:
            write_json(json_file, document | state)
            write_text(chart_file, chart.draw(runs, heading, best["name"]))
        except OSError as error:
            print(results.table(runs))
            raise AccelError(f"Cannot write the results: {error}") from None

    lines = [f"Wrote {json_file} and {chart_file}.", "", best["reason"], best["command"] or ""]
    if dry:
        lines.insert(0, _DRY_RUN_NOTICE)
        if best["command"]:
            lines.insert(
                -1, "The command is for a GPU. Here, `sglang-accel serve` takes its flags."
            )
    print(results.table(runs), "\n".join(map(printable, lines)).rstrip(), sep="\n")
    return int(any("error" in run for run in runs))


def _measure(label: str, log: Path, *arguments: Any) -> results.Run:
    """Measure one variant in a process of its own, and print the progress."""
    say(label, end=" ... ")
    start = time.monotonic()
    try:
        log.parent.mkdir(exist_ok=True)
        run = isolated.run(log, measure.measure, *arguments)
    except OSError as error:
        raise AccelError(f"Cannot write the logs: {error}") from None
    outcome = f"failed (see {log.name}) after" if "error" in run else "done in"
    say(f"{outcome} {time.monotonic() - start:.0f} s")
    return run


def _command(flags: Sequence[str], dry: bool) -> str:
    """The command that serves a variant. After a dry run it drops `--device`, to suit a GPU."""
    return shlex.join(["sglang", "serve", *(host_flags.without(flags, "device") if dry else flags)])


def new_parser() -> argparse.ArgumentParser:
    parser = host_flags.new_parser("compare", __doc__)
    add = parser.add_argument
    add(
        "--variant",
        action="append",
        type=_split,
        metavar='"FLAGS"',
        help="what to add to the shared flags; it repeats; default: all that apply",
    )
    add("--baseline", metavar="MODEL", help="what stock serves, if MODEL is already quantized")
    add("--text", type=Path, metavar="FILE", help=".txt or .jsonl to score; default: built-in text")
    add(
        "--accuracy-budget",
        type=_percent,
        default=5.0,
        metavar="PERCENT",
        help="how far the best choice may raise the perplexity; default: 5",
    )
    add("--prefer", choices=choice.PREFERENCES, help="default: speed, or memory in a dry run")
    for name, (meaning, *defaults) in _SIZES.items():
        usual, dry = (" ".join(map(str, d)) if isinstance(d, list) else d for d in defaults)
        add(
            flag_of(name),
            type=host_flags.positive,
            nargs="+" if isinstance(defaults[0], list) else None,
            metavar="N",
            help=f"{meaning}; default: {usual}, or {dry} in a dry run",
        )
    add("--json", type=_writable, metavar="FILE", help="default: compare-<date>-<time>.json")
    add("--chart", type=_writable, metavar="FILE", help="an SVG; default: named as the JSON")
    return parser


def _files(options: argparse.Namespace) -> tuple[Path, Path]:
    now = datetime.datetime.now()
    try:
        json_file = options.json or _writable(f"compare-{now:%Y%m%d-%H%M%S}.json")
        chart_file = options.chart or _writable(str(json_file.with_suffix(".svg")))
    except argparse.ArgumentTypeError as error:
        raise AccelError(f"compare {error}. Name other files with --json and --chart.") from None
    if len({json_file, chart_file, options.text and _real(options.text)}) < 3:
        raise AccelError("--json, --chart and --text each need a file of their own.")
    if chart_file.suffix.lower() != ".svg":
        raise AccelError(f"The chart is an SVG, so name it .svg, not {chart_file.name}.")
    return json_file, chart_file


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 2.5")


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} in {text!r}") from None


def _real(path: str | Path) -> Path:
    """`Path.resolve` raises on a loop of links."""
    return Path(os.path.realpath(path))


def _writable(text: str) -> Path:
    """Checked first, so that minutes of measuring are not lost to a typing error."""
    path = _real(text)
    if (os.path.lexists(path) and not path.is_file()) or not (
        path.parent.is_dir() and os.access(path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def _attach_variants(arguments: Sequence[str]) -> list[str]:
    """Turn `--variant X` into `--variant=X`, or argparse would read a bare flag X as an option."""
    attached: list[str] = []
    for argument in arguments:
        if attached[-1:] == ["--variant"]:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached
