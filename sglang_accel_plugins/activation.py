"""What the chosen plugins did to one rank's model: the layers that each took, and its report."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import EngineInfo, LeftAlone, LinearImplementation, LinearLayer
from sglang_accel_plugins.manager import Plugin
from sglang_accel_plugins.report import Report
from sglang_accel_plugins.settings import Settings


class Activation:
    def __init__(self, plugins: Sequence[Plugin], settings: Settings, engine: EngineInfo) -> None:
        self._plugins = plugins
        self._context = {"settings": settings, "engine": engine}
        self._takers = [plugin for plugin in plugins if plugin.implements("accel_linear")]
        self._taken: dict[str, list[LinearImplementation]] = {p.name: [] for p in plugins}
        self._left: dict[str, Counter[str]] = {p.name: Counter() for p in plugins}

    @property
    def replaces_linears(self) -> bool:
        return bool(self._takers)

    @property
    def linears(self) -> list[LinearImplementation]:
        return [linear for linears in self._taken.values() for linear in linears]

    def offer(self, layer: LinearLayer) -> LinearImplementation | None:
        """The implementation of the one plugin that wants `layer`, if one does."""
        claims = {}
        for plugin in self._takers:
            answer = plugin.ask("accel_linear", layer=layer, **self._context)
            if isinstance(answer, LinearImplementation):
                claims[plugin.name] = answer
                self._taken[plugin.name].append(answer)
            elif isinstance(answer, LeftAlone | None):
                self._left[plugin.name][answer.reason if answer else "not wanted"] += 1
            else:
                raise AccelError(f"accel_linear of the {plugin.name} plugin returned {answer!r}.")
        if len(claims) > 1:
            raise AccelError(
                f"The plugins {' and '.join(claims)} each want the layer {layer.name}. "
                "Keep one, and turn the rest off with --no-plugin."
            )
        return next(iter(claims.values()), None)

    def withhold(self, reason: str) -> None:
        """Count a layer that the host cannot offer."""
        for plugin in self._takers:
            self._left[plugin.name][reason] += 1

    def check_each_took_some(self) -> None:
        for plugin in self._takers:
            if not self._taken[plugin.name]:
                reasons = "; ".join(self._left[plugin.name]) or "it has no linear layers"
                raise AccelError(
                    f"The {plugin.name} plugin can take no layer of this model ({reasons}). "
                    f"Serve it with --no-plugin {plugin.name}."
                )

    def warm_up(self) -> Report:
        report: Report = {}
        for plugin in self._plugins:
            linears = self._taken[plugin.name]
            details: dict[str, Any] = dict(
                plugin.ask("accel_warm_up", linears=linears, **self._context) or {}
            )
            report[plugin.name] = {
                "backend": "+".join(sorted({linear.backend for linear in linears})) or "none",
                **details,
                "layers": len(linears),
                "left_alone": dict(self._left[plugin.name]),
                "notes": dict(Counter(linear.note for linear in linears if linear.note)),
            }
        return report
