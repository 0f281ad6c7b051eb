"""Measure which kernels are fastest for a model, and keep that for later starts."""

import argparse
import os
from collections.abc import Sequence

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.core.report import describe
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import engine
from sglang_accel_plugins.utils import environment

# Tuning depends on the layers' shapes alone, and is over before graphs are captured.
_FLAGS = (
    *("--log-level", "warning"),
    *("--load-format", "dummy"),
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
)


def new_parser() -> argparse.ArgumentParser:
    parser = host_flags.new_parser("tune", __doc__)
    parser.add_argument("--force", action="store_true", help="measure known shapes again too")
    return parser


def main(arguments: Sequence[str]) -> int:
    options, flags = host_flags.parse(new_parser(), arguments)
    os.environ[environment.RETUNE if options.force else environment.TUNE] = "1"

    with engine.running([*_FLAGS, *host_flags.prepare(flags)]) as running:
        report = running.get_server_info()["accel_plugins"]
    if not report:
        raise AccelError("No plugin is on. Add the flags that you serve with: --plugin gemlite.")
    print("\n".join(describe(report)))
    if all(entry["backend"] == "reference" for entry in report.values()):
        print("A dry run has no kernels, so nothing was tuned.")
    if any(entry.get("stored", 0) < entry.get("tuned", 0) for entry in report.values()):
        raise AccelError(
            f"The results were not stored. Set {environment.CACHE_DIR} to a writable folder."
        )
    return 0
