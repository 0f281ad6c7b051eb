"""What the user asked for: the options that plugins offer, and a frozen record of their values."""

import builtins
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sglang_accel_plugins.checkpoint import Checkpoint
from sglang_accel_plugins.errors import AccelError

QUANTIZE_HEAD = "quantize_head"
"""The option with which the host offers the head."""


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


@dataclass(frozen=True)
class Option:
    """A flag, `--config` key and `Engine` keyword. Several plugins may offer the same one."""

    name: str
    """The keyword, such as `torchao_config`. The flag is `--torchao-config`."""
    help: str
    """What the option does and which values it takes. Errors quote it."""
    type: builtins.type[str | int | float | bool] = str
    """`bool` makes a flag that takes no value."""
    for_checkpoints: bool = False
    """Whether it may be meant for a plugin that only the checkpoint turns on."""
    any_case: bool = False
    """Whether the value is a name that may be written in capitals. Plugins get it in lower case."""
    exclusive: bool = False
    """Whether the plugins that offer it do the same job, so that only one of them can be on."""

    @property
    def flag(self) -> str:
        return flag_of(self.name)


@dataclass(frozen=True)
class Settings:
    """Made once from the flags or keywords, and sent to every worker."""

    plugins: tuple[str, ...] = ()
    no_plugins: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    checkpoint: Checkpoint | None = None
    """A plugin's description of the model's config files. Set once SGLang has located them."""
    source: Checkpoint | None = None
    """In place of `checkpoint`, where a plugin quantizes that again. See `accel_source`."""

    def get(self, name: str, default: Any = None) -> Any:
        """The value that the user gave for an option, or else `default`."""
        return dict(self.options).get(name, default)


def read_settings(values: Mapping[str, Any], options: Iterable[Option]) -> Settings:
    """Extract the plugins' settings from parsed flags or `Engine` keywords."""
    given = {}
    for option in options:
        value = values.get(option.name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        # Old commands pass an empty string for "not set".
        if value is None or value == "" or (option.type is bool and value is False):
            continue
        if type(value) is not option.type and (type(value), option.type) != (int, float):
            raise AccelError(f"{option.name} takes a {option.type.__name__}, not {value!r}.")
        given[option.name] = str(value).lower() if option.any_case else value
    return Settings(_names(values, "plugin"), _names(values, "no_plugin"), tuple(given.items()))


def _names(values: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = values.get(key)
    items = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(i, str) for i in items):
        raise AccelError(f"{key} takes a plugin's name or a list of names, not {value!r}.")
    names = (name.strip().lower() for item in items for name in item.split(","))
    return tuple(dict.fromkeys(name for name in names if name))
