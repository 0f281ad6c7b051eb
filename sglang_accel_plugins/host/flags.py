"""Add the plugins' options to SGLang's command line, `--config` YAML and `Engine` keywords."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import config_file, seams
from sglang_accel_plugins.settings import Settings, read_settings


def install() -> None:
    _set_aside_clashes()
    seams.ADD_FLAGS.wrap(_add_flags)
    seams.READ_FLAGS.wrap(_read_flags)
    seams.ENGINE_ARGS.replace(staticmethod(_taking_our_keywords(seams.ENGINE_ARGS.get())))


def install_config_file() -> None:
    seams.READ_CONFIG_FILE.wrap(_read_config_file)


def settings_of(server_args: Any) -> Settings:
    # ServerArgs is read-only except for attributes that start with "_". Those are pickled too.
    return getattr(server_args, "_accel_settings", Settings())


def change_settings(server_args: Any, settings: Settings) -> None:
    server_args._accel_settings = settings


def are_checked(server_args: Any) -> bool:
    """Whether the launcher has already validated the settings."""
    return getattr(server_args, "_accel_checked", False)


@contextlib.contextmanager
def plain_errors(server_args: Any) -> Iterator[None]:
    """On a command line, turn an `AccelError` into an exit with no traceback, as argparse does."""
    try:
        yield
    except AccelError as error:
        if getattr(server_args, "_accel_from_flags", False):
            raise SystemExit(f"error: {error}") from None
        raise


def _set_aside_clashes() -> None:
    """Disable plugins that reuse a flag of SGLang's, which would make argparse fail for all."""
    plugins = manager.installed()
    taken = set(seams.SERVER_ARGS.get().__struct_fields__) | {"config", "help"}
    for plugin in list(plugins.plugins.values()):
        if clashes := [option.flag for option in plugin.options if option.name in taken]:
            plugins.set_aside(plugin.name, f"SGLang has its own {', '.join(clashes)}")


class _Extend(argparse._StoreAction):
    """`action="extend"`, as a store action: SGLang's YAML reader refuses other kinds."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *values])


def _add_flags(original: Callable[..., Any], parser: argparse.ArgumentParser) -> Any:
    result = original(parser)
    add_ours(parser, manager.installed())
    return result


def add_ours(parser: argparse.ArgumentParser, plugins: manager.Manager) -> None:
    group = parser.add_argument_group("sglang-accel-plugins")
    for flag, effect in (("--plugin", "on"), ("--no-plugin", "off")):
        text = f"Turn plugins {effect}. Repeat it or use commas: {','.join(plugins.names)}."
        group.add_argument(flag, action=_Extend, nargs="+", metavar="NAME", help=text)
    for option in plugins.options:
        kind: Any = {"action": "store_true"} if option.type is bool else {"type": option.type}
        group.add_argument(option.flag, help=option.help.replace("%", "%%"), **kind)


def _read_flags(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    server_args = original(cls, args)
    server_args._accel_from_flags = True
    with plain_errors(server_args):
        _attach(server_args, vars(args))
    return server_args


def _read_config_file(_: Callable[..., Any], merger: Any, file_path: str) -> dict[str, Any]:
    seams.CHECK_CONFIG_FILE.get()(merger, file_path)
    try:
        return config_file.read(file_path)
    except AccelError as error:
        raise SystemExit(f"error: {error}") from None


def _taking_our_keywords(server_args_class: Any) -> Callable[..., Any]:
    """Replaces `Engine.server_args_class`. `Engine.__init__` is running when plugins load."""
    ours = manager.installed().keywords

    def make(**keywords: Any) -> Any:
        server_args = server_args_class(**{k: v for k, v in keywords.items() if k not in ours})
        _attach(server_args, keywords)
        return server_args

    # SGLang 1.0.1 looks keywords up here.
    make.__struct_fields__ = server_args_class.__struct_fields__  # type: ignore[attr-defined]
    return make


def _attach(server_args: Any, values: dict[str, Any]) -> None:
    plugins = manager.installed()
    server_args._accel_settings = read_settings(values, plugins.options)
    # Report a misspelt name before the model is downloaded.
    plugins.select(server_args._accel_settings, early=True)
