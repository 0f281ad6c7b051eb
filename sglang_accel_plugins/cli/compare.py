"""Measure stock SGLang and each variant on the real engine, one after the other."""

import argparse
import datetime
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sglang_accel_plugins import manager
from sglang_accel_plugins.cli import host_flags, results
from sglang_accel_plugins.cli.measure import Workload, measure
from sglang_accel_plugins.cli.terminal import printable
from sglang_accel_plugins.files import write_json
from sglang_accel_plugins.versions import installed_versions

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


def main(arguments: Sequence[str]) -> int:
    options, shared = host_flags.parse(_parser(), _attach_variants(arguments))
    workload = Workload(options.batch_size, options.input_len, options.output_len, options.repeats)
    stock = ["--no-plugin", ",".join(manager.installed().names)]
    runs: list[dict[str, Any]] = []
    for name, own in [("stock", stock), *((shlex.join(own), own) for own in options.variant)]:
        print(f"Measuring {printable(name)}", file=sys.stderr)
        flags = [*_FLAGS, *shared, *own]
        runs.append({"name": name, "flags": flags, **measure(flags, workload)})
        if "error" in runs[0]:
            break  # There is nothing to compare with.
    results.add_ratios(runs)

    print(results.table(runs))
    if options.json:
        document = {
            "format": results.FORMAT,
            "date": datetime.date.today().isoformat(),
            "gpu": runs[0].get("gpu"),
            "versions": installed_versions(*_LIBRARIES),
            "workload": asdict(workload),
            "runs": runs,
        }
        write_json(options.json, document)
    return int(any("error" in run for run in runs))


def _parser() -> argparse.ArgumentParser:
    parser = host_flags.new_parser("compare", __doc__)
    parser.add_argument(
        "--variant",
        action="append",
        required=True,
        type=_split,
        metavar='"FLAGS"',
        help="what to add to the shared flags; repeat it for more variants",
    )
    number: dict[str, Any] = {"type": host_flags.positive, "metavar": "N"}
    parser.add_argument("--batch-size", nargs="+", default=[1, 32], help="default: 1 32", **number)
    parser.add_argument("--input-len", default=1024, help="prompt tokens; default: 1024", **number)
    parser.add_argument("--output-len", default=128, help="decode steps; default: 128", **number)
    parser.add_argument("--repeats", default=5, help="timings of each kind; default: 5", **number)
    parser.add_argument("--json", type=_writable, metavar="FILE", help="write the figures here too")
    return parser


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} in {text!r}") from None


def _writable(text: str) -> Path:
    """Checked first, so that minutes of measuring are not lost to a typing error."""
    path = Path(text).resolve()
    if (path.exists() and not path.is_file()) or not (
        path.parent.is_dir() and os.access(path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def _attach_variants(arguments: Sequence[str]) -> list[str]:
    """argparse would take a variant that is one bare flag for an option of its own."""
    attached: list[str] = []
    for argument in arguments:
        if attached[-1:] == ["--variant"]:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached
