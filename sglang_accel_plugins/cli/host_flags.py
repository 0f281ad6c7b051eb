"""Command lines that mix a command's own options with flags for SGLang."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import config_file, dry_run
from sglang_accel_plugins.settings import flag_of

# The flags that `peek` reads, each with its aliases.
_PEEKED_FLAGS = {
    "model_path": ("--model",),
    "revision": (),
    "config": (),
    "device": (),
    "calibration": (),
    "tp_size": ("--tp", "--tensor-parallel-size"),
}


def new_parser(
    command: str, description: str | None, model: str = "MODEL"
) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"sglang-accel {command}",
        usage=f"%(prog)s {model} [options] [flags of sglang serve]",
        description=description,
        allow_abbrev=False,
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def parse(
    parser: argparse.ArgumentParser, arguments: Sequence[str], default_model: str | None = None
) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the flags for SGLang, which include the model."""
    options, flags = parser.parse_known_args(name_model(arguments))
    if not peek(flags).model_path:
        if default_model is None:
            parser.error("name a model: a folder, or an id on the Hugging Face Hub")
        flags = ["--model-path", default_model, *flags]
    return options, flags


def name_model(arguments: Sequence[str]) -> list[str]:
    """Turn a leading MODEL into `--model-path MODEL`, as `sglang serve` does."""
    leads = bool(arguments) and not arguments[0].startswith("-")
    return ["--model-path", *arguments] if leads else list(arguments)


def peek(flags: Sequence[str]) -> argparse.Namespace:
    """Parse the flags that are needed before SGLang is imported, also from a `--config` file."""
    parser = _parser_of(*_PEEKED_FLAGS)
    if file := parser.parse_known_args(flags)[0].config:
        default_device()  # Raises a clear error if SGLang, and so PyYAML, is not installed.
        saved = config_file.read(file).items()
        flags = [*(f"--{key}={value}" for key, value in saved), *flags]
    return parser.parse_known_args(flags)[0]


def without(flags: Sequence[str], *names: str) -> list[str]:
    """Drop some of the flags that `peek` knows."""
    return _parser_of(*names).parse_known_args(flags)[1]


def _parser_of(*names: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang-accel", add_help=False, allow_abbrev=False)
    for name in names:
        kind: Any = {"type": int, "default": 1} if name == "tp_size" else {}
        parser.add_argument(flag_of(name), *_PEEKED_FLAGS[name], **kind)
    return parser


def default_device() -> str:
    if importlib.util.find_spec("sglang") is None:
        raise AccelError("SGLang is not installed. Run: pip install sglang==0.5.23")
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def device_for(flags: Sequence[str]) -> str:
    found = default_device()
    return str(peek(flags).device or found)


def prepare(flags: Sequence[str]) -> list[str]:
    """Set up a dry run where one is asked for or there is no GPU. Returns the flags to use."""
    if device_for(flags) != "cpu":
        return list(flags)
    if peek(flags).device is None:
        print("No GPU was found, so this is a dry run on the CPU.", file=sys.stderr)
    dry_run.enter()
    return [*dry_run.FLAGS, *flags]
