"""Low-bit weights, quantized on load.

Every engine imports this module, so whatever needs torch or gemlite is imported inside a hook.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    EngineInfo,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    Option,
    Problem,
    Settings,
    hookimpl,
)
from sglang_accel_plugins.core.requirements import (
    check_16_bits,
    check_unquantized,
    device_problems,
    library_problems,
)
from sglang_accel_plugins.gemlite.scheme import DEFAULT, HELP, SMALLEST_GROUP, Scheme
from sglang_accel_plugins.quant import prefill

# As in the `gemlite` extra. We use torchao's private HQQ solver and gemlite's kernel signatures.
_TO_QUANTIZE = {"torchao": ">=0.18,<0.19"}
_TO_MULTIPLY = {"gemlite": ">=0.6,<0.7", "triton": ">=3.6"}


def _scheme(settings: Settings) -> Scheme:
    return Scheme.parse(settings.get("torchao_config", DEFAULT))


@hookimpl
def accel_options() -> Iterable[Option]:
    return [Option("torchao_config", HELP, any_case=True, exclusive=True), prefill.OPTION]


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    return str(settings.get("torchao_config", "")).startswith("gemlite")


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems(_TO_QUANTIZE | (_TO_MULTIPLY if device == "cuda" else {}))
    yield from device_problems(device, (8, 0), "an A100, an RTX 30")


@hookimpl
def accel_variants(checkpoint: Checkpoint | None, device: str) -> list[str]:
    return [] if checkpoint else prefill.variants(f"--torchao-config {DEFAULT}", device)


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    scheme = _scheme(settings)
    check_unquantized("gemlite", str(scheme), engine)
    check_16_bits(str(scheme), engine)
    prefill.check(settings, engine, [scheme.bits])
    if engine.deterministic:
        raise AccelError(
            f"{scheme} picks its kernel by batch size, so results vary slightly with the batch. "
            "Drop --enable-deterministic-inference, or use --no-plugin gemlite."
        )


@hookimpl
def accel_linear(settings: Settings, layer: LinearLayer) -> LinearImplementation | LeftAlone:
    from sglang_accel_plugins.gemlite.linear import GemliteLinear

    if layer.inputs < SMALLEST_GROUP or not layer.outputs:
        return LeftAlone("narrower than one group")
    if layer.device.type == "cuda" and layer.dtype.itemsize != 2:
        return LeftAlone("the model keeps it in 32 bits")
    return GemliteLinear(layer, _scheme(settings), prefill.in_fp8(settings))


@hookimpl
def accel_warm_up(settings: Settings, engine: EngineInfo, linears: Sequence[Any]) -> dict[str, Any]:
    from sglang_accel_plugins.quant.layers.wna16 import summarize

    details = {"scheme": str(_scheme(settings)), **summarize(linears)}
    if engine.device != "cuda":
        return details
    from sglang_accel_plugins.gemlite.warm_up import warm_up

    return details | warm_up(linears)
