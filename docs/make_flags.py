"""Print docs/flags.md from the installed package: python docs/make_flags.py > docs/flags.md"""

import argparse
import re
from importlib import metadata

from sglang_accel_plugins import cli, hookspecs
from sglang_accel_plugins.core.manager import Manager

HEAD = """\
# Flags

<!-- Made by docs/make_flags.py. A test fails when this page is out of date. -->

## For SGLang

Each works on `sglang serve` and `python -m sglang.launch_server`, as a key in `--config` YAML, and
as an `Engine` keyword: `--torchao-config` is `torchao_config=`.

| Flag | Plugin | Does |
|---|---|---|
| `--plugin NAME` | any | Turns a plugin on, with its defaults. It repeats, or takes commas. |
| `--no-plugin NAME` | any | Keeps a plugin off, whatever other flags or the checkpoint say. |"""
VALUES = {str: " NAME", int: " N", float: " X", bool: ""}


def text(words):
    words = re.sub(r"[\w-]*<[\w<>-]+>(?:\.json)?|--plugin [\w-]+|--[\w-]+", r"`\g<0>`", words or "")
    return words.replace("|", r"\|")


def option_rows():
    ours = metadata.distribution("sglang-accel-plugins").entry_points
    plugins = Manager(ours.select(group=hookspecs.GROUP))
    for option in plugins.options:
        owners = ", ".join(f"[{name}]({name}.md)" for name in sorted(plugins.owners(option)))
        yield f"| `{option.flag}{VALUES[option.type]}` | {owners} | {text(option.help)} |"


def argument_rows(parser):
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction):
            continue
        value = action.metavar or r"\|".join(action.choices or ()) or action.dest.upper()
        words = [*action.option_strings, *{0: [], "+": [value, "..."]}.get(action.nargs, [value])]
        yield f"| `{' '.join(words)}` | {text(action.help)} |"


def page():
    lines = [HEAD, *option_rows()]
    for name, command in cli.COMMANDS.items():
        parser = command.new_parser() if hasattr(command, "new_parser") else None
        lines += [
            "",
            f"## sglang-accel {name}",
            "",
            (parser.description if parser else command.__doc__),
        ]
        if parser and parser.usage:
            lines += ["", f"`{parser.usage % {'prog': parser.prog}}`"]
        if parser:
            lines += ["", "| Argument | Meaning |", "|---|---|", *argument_rows(parser)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
