"""The `sglang-accel` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from sglang_accel_plugins.cli.terminal import printable
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.utils.versions import installed_version

# Each is a module of this package. It has a `main`, and its docstring is the command's help.
_NAMES = ("doctor", "generate", "serve", "compare", "tune", "inspect", "quantize", "one-batch")
COMMANDS = {name: import_module(f"{__name__}.{name.replace('-', '_')}") for name in _NAMES}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Printing must not fail in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="sglang-accel", description="Check, try and measure accelerator plugins for SGLang."
    )
    version = f"%(prog)s {installed_version('sglang-accel-plugins')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    # Each command reads its own arguments, most of which it passes on to SGLang.
    command = COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        return int(command.main(arguments[1:]))
    except AccelError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
