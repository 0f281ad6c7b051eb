"""torchao's schemes, applied on load or as a checkpoint holds them."""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    AccelError,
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
    StoredLinear,
    hookimpl,
)
from sglang_accel_plugins.core.requirements import (
    FOR_FP8_ACTIVATIONS,
    device_problems,
    has_fp8,
    library_problems,
)
from sglang_accel_plugins.quant import calibration, head, plugin, prefill
from sglang_accel_plugins.quant.formats import torchao
from sglang_accel_plugins.quant.formats.base import Tensors
from sglang_accel_plugins.quant.formats.torchao.config import schemes_of
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.scheme import Scheme

_FORMATS = plugin.Formats(torchao.FORMAT)
_HELP = f"Valid torchao schemes are {', '.join(SCHEMES)}."


def parse(name: str | None) -> Scheme:
    if name is None:
        raise AccelError(
            f"The torchao plugin needs --torchao-config SCHEME, or a torchao checkpoint. {_HELP}"
        )
    if name not in SCHEMES:
        raise AccelError(f"Unknown scheme {name!r}. {_HELP}")
    return SCHEMES[name]


@hookimpl
def accel_options() -> Iterable[Option]:
    return [
        Option("torchao_config", _HELP, any_case=True, exclusive=True),
        prefill.OPTION,
        calibration.OPTION,
        head.OPTION,
    ]


@hookimpl
def accel_checkpoint(files: ModelFiles) -> Checkpoint | None:
    return _FORMATS.describe(files)


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    named = str(settings.get("torchao_config", "")).startswith(("int4wo", "int8", "fp8"))
    return named or _FORMATS.own(settings.checkpoint) is not None


@hookimpl
def accel_source(settings: Settings, files: ModelFiles) -> Checkpoint | None:
    scheme = SCHEMES.get(settings.get("torchao_config"))
    return plugin.source(scheme, files) if scheme else None


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems(
        plugin.TO_QUANTIZE | (plugin.TO_MULTIPLY if device == "cuda" else {})
    )
    yield from device_problems(device, (8, 0), "an A100, an RTX 30")


@hookimpl
def accel_variants(checkpoint: Checkpoint | None, device: str) -> list[str]:
    if checkpoint is None:
        wide = ("int8wo", "fp8dq-per_row" if has_fp8(device) else "int8dq")
        four_bits = head.also(prefill.variants("--torchao-config int4wo-64", device))
        return [*four_bits, *(f"--torchao-config {name}" for name in wide)]
    if not _FORMATS.own(checkpoint):
        return []
    narrow = any(scheme.bits <= prefill.MAX_BITS for scheme in schemes_of(checkpoint))
    flags = "--plugin torchao"
    return head.also(prefill.variants(flags, device) if narrow else [flags])


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    name = settings.get("torchao_config")
    if checkpoint := _FORMATS.own(settings.checkpoint):
        schemes = schemes_of(checkpoint)
        if name and {parse(name)} != schemes:
            raise AccelError(
                f"This checkpoint is already in {' and '.join(sorted(map(str, schemes)))}. Drop "
                f"--torchao-config {name}, or use the 16-bit checkpoint."
            )
    else:
        schemes = {parse(name)}
        plugin.check_unquantized("torchao", parse(name), engine)
    plugin.check("torchao", settings, engine, schemes)
    for scheme in schemes:
        if scheme.codes == "fp8" and scheme.activations != "16-bit":
            for problem in device_problems(engine.device, *FOR_FP8_ACTIVATIONS):
                raise AccelError(f"{scheme} cannot run. {problem} fp8wo needs only 8.0.")


@hookimpl
def accel_calibration(settings: Settings) -> CalibrationText | None:
    return calibration.text(
        settings,
        None if _FORMATS.own(settings.checkpoint) else parse(settings.get("torchao_config")),
    )


@hookimpl
def accel_linear(
    settings: Settings, engine: EngineInfo, layer: LinearLayer
) -> LinearImplementation | LeftAlone:
    return plugin.on_load(settings, engine, layer, parse(settings.get("torchao_config")))


@hookimpl
def accel_weights(
    settings: Settings, engine: EngineInfo, files: Sequence[str], tensors: Tensors
) -> Iterable[Any]:
    if settings.source:
        return plugin.read_source(settings.source, engine, tensors)
    return _FORMATS.read(settings, files, tensors)


@hookimpl
def accel_stored_linear(settings: Settings, layer: LinearLayer) -> StoredLinear:
    return _FORMATS.new_linear(settings, layer)


@hookimpl
def accel_experts(
    settings: Settings, engine: EngineInfo, layer: ExpertsLayer
) -> ExpertsImplementation | LeftAlone:
    if layer.stored is not None:
        return _FORMATS.new_experts(settings, layer)
    return plugin.experts_on_load(settings, engine, layer, parse(settings.get("torchao_config")))


@hookimpl
def accel_head(layer: HeadLayer) -> LinearImplementation:
    return head.new(layer)


@hookimpl
def accel_warm_up(
    engine: EngineInfo, linears: Sequence[Any], experts: Sequence[Any]
) -> dict[str, Any]:
    return plugin.warm_up("torchao", engine, linears, experts)
