"""Say whether SGLang and each plugin can run here, and how to mend what cannot."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import Problem
from sglang_accel_plugins.host import dry_run, entry, seams
from sglang_accel_plugins.utils.versions import installed_version


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang-accel doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(arguments: Sequence[str]) -> int:
    options = new_parser().parse_args(arguments)
    with contextlib.redirect_stdout(sys.stderr):  # Libraries print as they are imported.
        findings = examine()
    print(json.dumps(findings, indent=2) if options.json else "\n".join(_lines(findings)))
    return 1 if findings["host"]["problems"] else 0


def examine() -> dict[str, Any]:
    try:
        device = host_flags.default_device()
    except AccelError as error:
        device, faults = "cpu", [str(error)]
    else:
        if device == "cpu":
            dry_run.enter()
        faults = seams.faults()
        if not faults:
            entry.register()  # As at start-up, this disables plugins whose flags clash.
    version = installed_version("sglang")
    plugins = manager.installed()
    problems = {name: plugin.problems(device) for name, plugin in plugins.plugins.items()}
    for name, reason in plugins.broken.items():
        problems[name] = [Problem(f"It failed to load: {reason}.", "Update or uninstall it.")]
    if faults:
        tested = " or ".join(seams.TESTED_VERSIONS)
        no_host = Problem("It cannot attach to SGLang.", f"Install SGLang {tested}.")
        problems = {name: [no_host, *found] for name, found in problems.items()}
    return {
        "format": 1,
        "device": device,
        "host": {
            "version": version,
            "tested": version in seams.TESTED_VERSIONS,
            "seams": len(seams.ALL),
            "problems": faults,
        },
        "plugins": {
            name: {
                "available": not any(problem.blocks for problem in found),
                "problems": [asdict(problem) for problem in found],
            }
            for name, found in sorted(problems.items())
        },
    }


def _lines(findings: dict[str, Any]) -> list[str]:
    host = findings["host"]
    state = "not usable" if host["problems"] else f"all {host['seams']} seams are there"
    untested = " (untested)" if host["version"] and not host["tested"] else ""
    lines = [f"SGLang {host['version'] or '(none)'}{untested}: {state}"]
    lines += [f"  {problem}" for problem in host["problems"]]
    usable = "usable" if findings["device"] == "cuda" else "usable as a dry run (no GPU was found)"
    for name, plugin in findings["plugins"].items():
        lines.append(f"{name}: {usable if plugin['available'] else 'not usable'}")
        lines += [f"  {Problem(**problem)}" for problem in plugin["problems"]]
    return lines
