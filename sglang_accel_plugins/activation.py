"""What the chosen plugins did to one rank's model: the layers that each took, and its report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import EngineInfo
from sglang_accel_plugins.layer_types import (
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    StoredLinear,
)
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
        self._details: dict[str, dict[str, Any]] = {p.name: {} for p in plugins}
        self._named = settings.plugins
        servers = [plugin for plugin in plugins if plugin.implements("accel_stored_linear")]
        self._server = servers[0] if servers and settings.checkpoint else None

    @property
    def serves_checkpoint(self) -> str | None:
        """The name of the plugin that serves the checkpoint's quantized layers, if one does."""
        return self._server.name if self._server else None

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
            self._check_took_some(plugin.name)

    def _check_took_some(self, name: str) -> None:
        if not self._taken[name]:
            reasons = "; ".join(self._left[name]) or "it has no linear layers"
            raise AccelError(
                f"The {name} plugin can take no layer of this model ({reasons}). "
                f"Serve it with --no-plugin {name}."
            )

    def new_stored(self, layer: LinearLayer) -> StoredLinear:
        """It counts only once it is kept, since the layer's weights may turn out to be 16-bit."""
        answer = self._server and self._server.ask(
            "accel_stored_linear", layer=layer, **self._context
        )
        if not isinstance(answer, StoredLinear):
            raise AccelError(
                f"accel_stored_linear of the {self.serves_checkpoint} plugin returned {answer!r}."
            )
        return answer

    def keep_stored(self, linear: StoredLinear) -> None:
        self._taken[str(self.serves_checkpoint)].append(linear)

    def leave_stored(self, reason: str) -> None:
        self._left[str(self.serves_checkpoint)][reason] += 1

    def close_stored(self, details: Mapping[str, Any]) -> None:
        """Taking no layer is an error only for a plugin that the user named."""
        name = str(self.serves_checkpoint)
        self._details[name].update(details)
        if name in self._named:
            self._check_took_some(name)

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
                **self._details[plugin.name],
                "layers": len(linears),
                "left_alone": dict(self._left[plugin.name]),
                "notes": dict(Counter(linear.note for linear in linears if linear.note)),
            }
        return report
