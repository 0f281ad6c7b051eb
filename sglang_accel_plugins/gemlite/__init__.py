"""Low-bit weights in gemlite's schemes, quantized on load."""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    CalibrationText,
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
    hookimpl,
)
from sglang_accel_plugins.core.requirements import device_problems, library_problems
from sglang_accel_plugins.gemlite.scheme import DEFAULT, HELP, parse
from sglang_accel_plugins.quant import calibration, head, plugin, prefill
from sglang_accel_plugins.quant.formats import fp8_source
from sglang_accel_plugins.quant.formats.base import Tensors
from sglang_accel_plugins.quant.scheme import Scheme

# As in the `gemlite` extra. We rely on the signatures of its kernels.
_TO_MULTIPLY = {"gemlite": ">=0.6,<0.7", **plugin.TO_MULTIPLY}


def _scheme(settings: Settings) -> Scheme:
    return parse(settings.get("torchao_config", DEFAULT))


@hookimpl
def accel_options() -> Iterable[Option]:
    return [
        Option("torchao_config", HELP, any_case=True, exclusive=True),
        prefill.OPTION,
        calibration.OPTION,
        head.OPTION,
    ]


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    return str(settings.get("torchao_config", "")).startswith("gemlite")


@hookimpl
def accel_source(settings: Settings, files: ModelFiles) -> Checkpoint | None:
    return plugin.source(_scheme(settings), files)


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems(plugin.TO_QUANTIZE | (_TO_MULTIPLY if device == "cuda" else {}))
    yield from device_problems(device, (8, 0), "an A100, an RTX 30")


@hookimpl
def accel_variants(checkpoint: Checkpoint | None, device: str) -> list[str]:
    applies = checkpoint is None or fp8_source.is_source(checkpoint)
    return head.also(prefill.variants(f"--torchao-config {DEFAULT}", device)) if applies else []


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    plugin.check_unquantized("gemlite", _scheme(settings), engine)
    plugin.check("gemlite", settings, engine, [_scheme(settings)])


@hookimpl
def accel_calibration(settings: Settings) -> CalibrationText | None:
    return calibration.text(settings, _scheme(settings))


@hookimpl
def accel_weights(settings: Settings, engine: EngineInfo, tensors: Tensors) -> Iterable[Any]:
    assert settings.source is not None
    return plugin.read_source(settings.source, engine, tensors)


@hookimpl
def accel_linear(
    settings: Settings, engine: EngineInfo, layer: LinearLayer
) -> LinearImplementation | LeftAlone:
    return plugin.on_load(settings, engine, layer, _scheme(settings))


@hookimpl
def accel_experts(
    settings: Settings, engine: EngineInfo, layer: ExpertsLayer
) -> ExpertsImplementation | LeftAlone:
    return plugin.experts_on_load(settings, engine, layer, _scheme(settings))


@hookimpl
def accel_head(layer: HeadLayer) -> LinearImplementation:
    return head.new(layer)


@hookimpl
def accel_warm_up(
    engine: EngineInfo, linears: Sequence[Any], experts: Sequence[Any]
) -> dict[str, Any]:
    return plugin.warm_up("gemlite", engine, linears, experts, with_gemlite=True)
