"""Find the installed plugins, and choose among them."""

import functools
import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import pluggy

from sglang_accel_plugins import hookspecs
from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles
from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.hookspecs import EngineInfo, Problem
from sglang_accel_plugins.settings import Option, Settings

logger = logging.getLogger(__name__)

FAULTS = (Exception, SystemExit)
"""What a broken plugin may raise. Some libraries exit as they are imported."""


@dataclass(frozen=True)
class Plugin:
    """A loaded plugin. Each has its own pluggy registry, so its errors affect no other."""

    name: str
    hook: pluggy.HookRelay
    options: tuple[Option, ...]

    def ask(self, hook: str, **arguments: Any) -> Any:
        """The plugin's answer, or None if it has none."""
        answers = getattr(self.hook, hook)(**arguments)
        return answers[0] if answers else None

    def implements(self, hook: str) -> bool:
        return bool(getattr(self.hook, hook).get_hookimpls())

    def problems(self, device: str) -> list[Problem]:
        try:
            return list(self.ask("accel_problems", device=device) or ())
        except FAULTS as error:
            return [Problem(f"Its check of this machine failed: {explain(error)}.", "Update it.")]

    def check(self, settings: Settings, engine: EngineInfo) -> None:
        self.ask("accel_check", settings=settings, engine=engine)
        if problems := [problem for problem in self.problems(engine.device) if problem.blocks]:
            raise AccelError(f"The {self.name} plugin cannot run. {' '.join(map(str, problems))}")


class Manager:
    """The plugins of some entry points. One that fails to load is an error only if requested."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self.plugins: dict[str, Plugin] = {}
        self.broken: dict[str, str] = {}
        for entry in sorted(entry_points, key=lambda entry: entry.name):
            name = entry.name.lower()
            try:
                if name in self.names:
                    raise AccelError("two installed packages give a plugin this name")
                self.plugins[name] = self._load(name, entry)
            except FAULTS as error:
                self.set_aside(name, explain(error))

    def _load(self, name: str, entry: metadata.EntryPoint) -> Plugin:
        registry = pluggy.PluginManager(hookspecs.GROUP)
        registry.add_hookspecs(hookspecs)
        registry.register(entry.load(), name)
        registry.check_pending()
        options = tuple(option for answer in registry.hook.accel_options() for option in answer)
        types = {"plugin": list, "no_plugin": list} | {o.name: o.type for o in self.options}
        for option in options:
            if not re.fullmatch(r"[a-z][a-z0-9_]*", option.name):
                raise AccelError(f"the option {option.name!r} needs a name such as my_option")
            if option.type not in (str, int, float, bool) or not isinstance(option.help, str):
                raise AccelError(f"{option.flag} needs a help text, and str, int, float or bool")
            if types.get(option.name, option.type) is not option.type:
                raise AccelError(f"{option.flag} is already an option of another type")
        return Plugin(name, registry.hook, options)

    def set_aside(self, name: str, reason: str) -> None:
        logger.warning("The %s plugin failed to load: %s", name, reason)
        self.plugins.pop(name, None)
        self.broken[name] = reason

    @property
    def names(self) -> list[str]:
        return sorted([*self.plugins, *self.broken])

    @property
    def keywords(self) -> set[str]:
        """The keywords that this package adds to `Engine`."""
        return {"plugin", "no_plugin", *(option.name for option in self.options)}

    @property
    def options(self) -> list[Option]:
        """Each option once, with the help of every plugin that offers it."""
        merged: dict[str, Option] = {}
        for plugin in self.plugins.values():
            for option in plugin.options:
                earlier = merged.setdefault(option.name, option)
                if option.help not in earlier.help:
                    merged[option.name] = replace(earlier, help=f"{earlier.help} {option.help}")
        return list(merged.values())

    def describe(
        self, files: ModelFiles, named: Collection[str] = (), without: Iterable[str] = ()
    ) -> tuple[str, Checkpoint] | None:
        """The first plugin that knows a checkpoint's format, and its description.

        Those that are `named` come first, and those that would have to be named come last.
        """
        opt_in = None
        for name in sorted(self.plugins.keys() - without, key=lambda own: (own not in named, own)):
            if checkpoint := self._ask_safely(name, "accel_checkpoint", files=files):
                if name in named or not checkpoint.opt_in:
                    return name, checkpoint
                opt_in = opt_in or (name, checkpoint)
        return opt_in

    def _ask_safely(self, name: str, hook: str, **arguments: Any) -> Any:
        """Call a hook. An `AccelError` reaches the user. Any other error disables the plugin."""
        try:
            return self.plugins[name].ask(hook, **arguments)
        except AccelError:
            raise
        except FAULTS as error:
            self.set_aside(name, f"{hook} raised {explain(error)}")
            return None

    def asked_for(self, settings: Settings) -> list[Plugin]:
        """The plugins that these settings name or imply, with no check of the request."""
        return [
            plugin
            for name, plugin in list(self.plugins.items())
            if name in settings.plugins or self._ask_safely(name, "accel_wanted", settings=settings)
        ]

    def select(self, settings: Settings, early: bool = False) -> list[Plugin]:
        """The plugins that these settings turn on. `early` is before the checkpoint is known."""
        asked = self.asked_for(settings)
        self._check_names(settings)
        options = [option for option in self.options if not (early and option.for_checkpoints)]
        self._check_are_used(options, settings, asked)
        for name, _ in settings.options:
            if name not in self.keywords:  # Its plugin broke after the flags were read.
                failed = "; ".join(f"{plugin}: {why}" for plugin, why in self.broken.items())
                raise AccelError(f"The option {name} belongs to a plugin that failed ({failed}).")
        chosen = [plugin for plugin in asked if plugin.name not in settings.no_plugins]
        self._check_exclusive({plugin.name for plugin in chosen})
        return chosen

    def _check_names(self, settings: Settings) -> None:
        for name in (*settings.plugins, *settings.no_plugins):
            if name not in self.names:
                known = ", ".join(self.names) or "none"
                raise AccelError(f"Unknown plugin {name!r}. Installed plugins: {known}.")
        for name in settings.plugins:
            if name in settings.no_plugins:
                raise AccelError(f"Both --plugin and --no-plugin name {name!r}. Remove one.")
            if name in self.broken:
                raise AccelError(f"The {name} plugin failed to load: {self.broken[name]}")

    def owners(self, option: Option) -> set[str]:
        return {
            plugin.name
            for plugin in self.plugins.values()
            if any(own.name == option.name for own in plugin.options)
        }

    def _check_exclusive(self, names: set[str]) -> None:
        for option in self.options:
            if option.exclusive and len(rivals := sorted(names & self.owners(option))) > 1:
                raise AccelError(
                    f"The plugins {' and '.join(rivals)} do the same job, so only one can be on. "
                    f"Drop --plugin, and let {option.flag} choose."
                )

    def _check_are_used(
        self, options: list[Option], settings: Settings, asked: list[Plugin]
    ) -> None:
        """Refuse an option that turns on no plugin, rather than silently ignore it."""
        for option in options:
            owners = self.owners(option)
            value = settings.get(option.name)
            is_used = owners & {plugin.name for plugin in asked} or owners <= {*settings.no_plugins}
            if value is not None and not is_used:
                given = option.flag if option.type is bool else f"{option.flag} {value!r}"
                raise AccelError(
                    f"{given} turns on no plugin "
                    f"(it is an option of {', '.join(sorted(owners))}). {option.help}"
                )


@functools.cache
def installed() -> Manager:
    return Manager(metadata.entry_points(group=hookspecs.GROUP))
