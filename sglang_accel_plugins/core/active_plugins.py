"""What the chosen plugins did to one rank's model: the layers that each took, and its report."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sglang_accel_plugins.core.manager import Plugin
from sglang_accel_plugins.core.report import Report
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.expert_types import ExpertsImplementation, ExpertsLayer
from sglang_accel_plugins.hookspecs import EngineInfo
from sglang_accel_plugins.layer_types import (
    GateImplementation,
    GateLayer,
    HeadLayer,
    Implementation,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    NormImplementation,
    NormLayer,
    StoredLinear,
    WeightsImplementation,
)
from sglang_accel_plugins.overlap_types import OverlapPlan, ParallelModel
from sglang_accel_plugins.settings import QUANTIZE_HEAD, Settings

Layer = LinearLayer | ExpertsLayer | NormLayer | GateLayer | ParallelModel
WITH_WEIGHTS = (LinearLayer, ExpertsLayer)
# For each kind: the hook that is offered it, under which name, and the answer that takes it.
_HOOKS: dict[type[Layer], tuple[str, str, type[Implementation]]] = {
    LinearLayer: ("accel_linear", "layer", LinearImplementation),
    HeadLayer: ("accel_head", "layer", LinearImplementation),
    ExpertsLayer: ("accel_experts", "layer", ExpertsImplementation),
    NormLayer: ("accel_norm", "layer", NormImplementation),
    GateLayer: ("accel_gate", "layer", GateImplementation),
    ParallelModel: ("accel_overlap", "model", OverlapPlan),
}


class ActivePlugins:
    def __init__(self, plugins: Sequence[Plugin], settings: Settings, engine: EngineInfo) -> None:
        self._plugins, self.engine = plugins, engine
        self._context = {"settings": settings, "engine": engine}
        self._taken: dict[str, list[Implementation]] = {p.name: [] for p in plugins}
        self._left: dict[str, Counter[str]] = {p.name: Counter() for p in plugins}
        self._details: dict[str, dict[str, Any]] = {p.name: {} for p in plugins}
        self._named = settings.plugins
        self.wants_head = bool(settings.get(QUANTIZE_HEAD) and self._takers(HeadLayer))
        servers = [plugin for plugin in plugins if plugin.implements("accel_stored_linear")]
        self._server = servers[0] if servers and settings.checkpoint else None
        readers = (plugin for plugin in plugins if plugin.implements("accel_source"))
        self._reader = next(readers, None) if settings.source else self._server

    @property
    def serves_checkpoint(self) -> str | None:
        """The name of the plugin that serves the checkpoint's quantized layers, if one does."""
        return self._server.name if self._server else None

    @property
    def reads_checkpoint(self) -> str | None:
        """The name of that plugin, or of the one that quantizes the checkpoint again."""
        return self._reader.name if self._reader else None

    @property
    def serves_stored_experts(self) -> bool:
        return bool(self._server and self._server.implements("accel_experts"))

    def replaces(self, *kinds: type[Layer]) -> str | None:
        """The name of a plugin that is offered such layers, if there is one."""
        return next((plugin.name for plugin in self._takers(*kinds)), None)

    def _takers(self, *kinds: type[Layer]) -> list[Plugin]:
        """Those that are offered such layers. What a checkpoint has in 16 bits stays so."""
        return [
            plugin
            for plugin in self._plugins
            if any(
                plugin.implements(_HOOKS[kind][0])
                for kind in kinds
                if kind not in WITH_WEIGHTS or plugin is not self._server
            )
        ]

    @property
    def holders(self) -> list[WeightsImplementation]:
        return _only(WeightsImplementation, itertools.chain(*self._taken.values()))

    def has_taken(self, plugin: str, layer: Implementation) -> bool:
        return any(each is layer for each in self._taken[plugin])

    def offer(self, layer: Layer) -> Any:
        """The implementation of the one plugin that wants `layer`, or None."""
        hook, argument, expected = _HOOKS[type(layer)]
        claims, plugins, unwanted = {}, self._takers(type(layer)), "not wanted"
        if isinstance(layer, ExpertsLayer):  # Whoever takes only linear layers leaves most weights.
            plugins, unwanted = self._takers(*WITH_WEIGHTS), "MoE experts stay 16-bit"
            if layer.stored is not None and self._server:
                plugins = [self._server]
        for plugin in plugins:
            answer = plugin.ask(hook, **{argument: layer}, **self._context)
            if isinstance(answer, expected):
                claims[plugin.name] = answer
                self._taken[plugin.name].append(answer)
            elif isinstance(answer, LeftAlone | None):
                self._left[plugin.name][answer.reason if answer else unwanted] += 1
            else:
                raise AccelError(f"{hook} of the {plugin.name} plugin returned {answer!r}.")
        if len(claims) > 1:
            raise AccelError(
                f"The plugins {' and '.join(claims)} each want the layer {layer.name}. "
                "Keep one, and turn the rest off with --no-plugin."
            )
        return next(iter(claims.values()), None)

    def withhold(self, reason: str, *kinds: type[Layer]) -> None:
        """Count a layer that the host cannot offer, for the plugins that take these kinds."""
        for plugin in self._takers(*kinds):
            self._left[plugin.name][reason] += 1

    def keep_holders(self, used: Collection[WeightsImplementation]) -> None:
        """Forget all other layers with weights, and so free their memory."""
        kept = set(map(id, used))
        for taken in self._taken.values():
            taken[:] = [
                each
                for each in taken
                if id(each) in kept or not isinstance(each, WeightsImplementation)
            ]

    def check_each_took_some(self, *kinds: type[Layer]) -> None:
        for plugin in self._takers(*kinds):
            self._check_took_some(plugin.name)

    def _check_took_some(self, name: str) -> None:
        if not self._taken[name]:
            reasons = "; ".join(self._left[name]) or "it has none of a kind that it replaces"
            raise AccelError(
                f"The {name} plugin can take no layer of this model ({reasons}). "
                f"Serve it with --no-plugin {name}."
            )

    def new_stored(self, layer: LinearLayer) -> StoredLinear:
        """The report counts it only after `keep_stored`, since it may turn out to be 16-bit."""
        answer = self._server and self._server.ask(
            "accel_stored_linear", layer=layer, **self._context
        )
        if not isinstance(answer, StoredLinear):
            raise AccelError(
                f"accel_stored_linear of the {self.serves_checkpoint} plugin returned {answer!r}."
            )
        return answer

    def read(self, files: Sequence[str], tensors: Iterable[Any]) -> Iterable[Any]:
        assert self._reader is not None
        answer = self._reader.ask("accel_weights", files=files, tensors=tensors, **self._context)
        return tensors if answer is None else answer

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

    def warm_up(self) -> None:
        for plugin in self._plugins:
            taken = self._taken[plugin.name]
            by_kind = {
                "linears": _only(LinearImplementation, taken),
                "experts": _only(ExpertsImplementation, taken),
                "norms": _only(NormImplementation, taken),
                "gates": _only(GateImplementation, taken),
            }
            details = plugin.ask("accel_warm_up", **by_kind, **self._context) or {}
            self._details[plugin.name] = {**details, **self._details[plugin.name]}

    def report(self) -> Report:
        report: Report = {}
        for name, taken in self._taken.items():
            plans, holders = _only(OverlapPlan, taken), _only(WeightsImplementation, taken)
            held = sum(holder.stored_bytes for holder in holders)
            report[name] = {
                "backend": "+".join(sorted({layer.backend for layer in taken})) or "none",
                **self._details[name],
                **{key: value for plan in plans for key, value in plan.details.items()},
                "layers": sum(layer.layers for layer in taken),
                **({"weight_bytes": held} if holders or name == self.serves_checkpoint else {}),
                "left_alone": dict(self._left[name]),
                "notes": dict(Counter(layer.note for layer in taken if layer.note)),
            }
        return report


def _only(kind: type, implementations: Iterable[Implementation]) -> list[Any]:
    return [each for each in implementations if isinstance(each, kind)]
