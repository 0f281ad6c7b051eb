"""GPTQ, AWQ, AutoRound and compressed-tensors checkpoints, served on our kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    EngineInfo,
    ExpertsImplementation,
    ExpertsLayer,
    HeadLayer,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    ModelFiles,
    Option,
    Problem,
    Settings,
    StoredLinear,
    hookimpl,
)
from sglang_accel_plugins.core.requirements import device_problems, library_problems
from sglang_accel_plugins.quant import head, plugin, prefill
from sglang_accel_plugins.quant.formats import wna16
from sglang_accel_plugins.quant.formats.base import Tensors, Weights
from sglang_accel_plugins.quant.scheme import Scheme

_FORMATS = plugin.Formats(*wna16.FORMATS)


def _schemes(checkpoint: Checkpoint) -> set[Scheme]:
    return {storage.scheme for storage in checkpoint.details.storages}


@hookimpl
def accel_options() -> Iterable[Option]:
    return [prefill.OPTION, head.OPTION]


@hookimpl
def accel_checkpoint(files: ModelFiles) -> Checkpoint | None:
    return _FORMATS.describe(files)


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems(plugin.TO_MULTIPLY if device == "cuda" else {})
    yield from device_problems(device, (8, 0), "an A100, an RTX 30")


@hookimpl
def accel_variants(checkpoint: Checkpoint | None, device: str) -> list[str]:
    if not (own := _FORMATS.own(checkpoint)) or own.not_served:
        return []
    narrow = any(scheme.bits <= prefill.MAX_BITS for scheme in _schemes(own))
    return head.also(prefill.variants("--plugin wna16", device) if narrow else ["--plugin wna16"])


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    if (checkpoint := _FORMATS.own(settings.checkpoint)) is None:
        raise AccelError(
            "The wna16 plugin needs a GPTQ, AWQ, AutoRound or compressed-tensors checkpoint, and "
            "this model is not one. To quantize it as it loads, use --torchao-config "
            "gemlite-32-4-64 in its place."
        )
    if checkpoint.not_served:
        raise AccelError(f"The wna16 plugin cannot serve this checkpoint: {checkpoint.not_served}.")
    plugin.check("wna16", settings, engine, _schemes(checkpoint))


@hookimpl
def accel_weights(settings: Settings, files: Sequence[str], tensors: Tensors) -> Weights:
    return _FORMATS.read(settings, files, tensors)


@hookimpl
def accel_stored_linear(settings: Settings, layer: LinearLayer) -> StoredLinear:
    return _FORMATS.new_linear(settings, layer)


@hookimpl
def accel_experts(settings: Settings, layer: ExpertsLayer) -> ExpertsImplementation | LeftAlone:
    return _FORMATS.new_experts(settings, layer)


@hookimpl
def accel_head(layer: HeadLayer) -> LinearImplementation:
    return head.new(layer)


@hookimpl
def accel_warm_up(
    engine: EngineInfo, linears: Sequence[Any], experts: Sequence[Any]
) -> dict[str, Any]:
    return plugin.warm_up("wna16", engine, linears, experts)
