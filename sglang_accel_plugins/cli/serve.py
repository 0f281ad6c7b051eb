"""Start a server: `sglang serve` on a GPU, and without one a dry run, which that cannot start."""

import argparse
from collections.abc import Sequence

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.host import engine, flags


def new_parser() -> argparse.ArgumentParser:
    return host_flags.new_parser("serve", __doc__)


def main(arguments: Sequence[str]) -> int:
    parser = new_parser()
    if {"-h", "--help"} & {*arguments}:
        flags.add_ours(parser, manager.installed())
        parser.epilog = "For SGLang's own flags, run: sglang serve --help"
    engine.serve(host_flags.prepare(host_flags.parse(parser, arguments)[1]))
    return 0
