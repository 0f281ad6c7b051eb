"""ModelOpt's FP8 checkpoints, served with every scale that they hold."""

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
from sglang_accel_plugins.core.requirements import (
    FOR_FP8_ACTIVATIONS,
    device_problems,
    library_problems,
)
from sglang_accel_plugins.quant import head, plugin
from sglang_accel_plugins.quant.formats import modelopt
from sglang_accel_plugins.quant.formats.base import Tensors, Weights

_FORMATS = plugin.Formats(modelopt.FORMAT)


def _checkpoint(settings: Settings) -> Checkpoint:
    if settings.source:
        raise AccelError(
            "This checkpoint is already quantized, and --torchao-config would quantize it again. "
            "Drop that flag, or --plugin modelopt-fp8."
        )
    if (checkpoint := _FORMATS.own(settings.checkpoint)) is None:
        raise AccelError(
            "The modelopt-fp8 plugin needs a ModelOpt FP8 checkpoint, and this model is not one. "
            "Make one with: sglang-accel quantize MODEL OUT"
        )
    if checkpoint.not_served:
        raise AccelError(
            f"The modelopt-fp8 plugin cannot serve this checkpoint: {checkpoint.not_served}."
        )
    return checkpoint


@hookimpl
def accel_options() -> Iterable[Option]:
    return [head.OPTION]


@hookimpl
def accel_checkpoint(files: ModelFiles) -> Checkpoint | None:
    return _FORMATS.describe(files)


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    return _FORMATS.own(settings.checkpoint) is not None


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems(plugin.TO_MULTIPLY if device == "cuda" else {})
    yield from device_problems(device, *FOR_FP8_ACTIVATIONS)


@hookimpl
def accel_variants(checkpoint: Checkpoint | None) -> list[str]:
    own = _FORMATS.own(checkpoint)
    return head.also(["--plugin modelopt-fp8"]) if own and not own.not_served else []


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    plugin.check("modelopt-fp8", settings, engine, [modelopt.scheme_of(_checkpoint(settings))])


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
    settings: Settings, engine: EngineInfo, linears: Sequence[Any], experts: Sequence[Any]
) -> dict[str, Any]:
    details = plugin.warm_up("modelopt-fp8", engine, linears, experts)
    del details["scheme"], details["fp8_prefill"]
    return {"algorithm": _checkpoint(settings).algorithm, **details}
