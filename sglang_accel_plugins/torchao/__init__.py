"""torchao's schemes, applied on load or as a checkpoint holds them.

Every engine imports this module, so whatever needs torch or torchao is imported inside a hook.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    EncodedWeight,
    EngineInfo,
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
    check_16_bits,
    check_unquantized,
    device_problems,
    has_fp8,
    library_problems,
)
from sglang_accel_plugins.quant import prefill
from sglang_accel_plugins.quant.formats.torchao import config
from sglang_accel_plugins.quant.scheme import HELP, Scheme

if TYPE_CHECKING:
    import torch

# As in the `torchao` extra. We use its private HQQ solver.
_TO_QUANTIZE = {"torchao": ">=0.18,<0.19"}


def _checkpoint(settings: Settings) -> Checkpoint | None:
    checkpoint = settings.checkpoint
    return checkpoint if checkpoint and checkpoint.method == config.METHOD else None


def _scheme(settings: Settings) -> Scheme:
    if (name := settings.get("torchao_config")) is None:
        raise AccelError(
            f"The torchao plugin needs --torchao-config SCHEME, or a torchao checkpoint. {HELP}"
        )
    return Scheme.parse(name)


@hookimpl
def accel_options() -> Iterable[Option]:
    return [Option("torchao_config", HELP, any_case=True, exclusive=True), prefill.OPTION]


@hookimpl
def accel_checkpoint(files: ModelFiles) -> Checkpoint | None:
    return config.read_checkpoint(files)


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    named = str(settings.get("torchao_config", "")).startswith(("int4wo", "int8", "fp8"))
    return named or _checkpoint(settings) is not None


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems(_TO_QUANTIZE | ({"triton": ">=3.6"} if device == "cuda" else {}))
    yield from device_problems(device, (8, 0), "an A100, an RTX 30")


@hookimpl
def accel_variants(checkpoint: Checkpoint | None, device: str) -> list[str]:
    if checkpoint is None:
        wide = ("int8wo", "fp8dq-per_row" if has_fp8(device) else "int8dq")
        four_bits = prefill.variants("--torchao-config int4wo-64", device)
        return [*four_bits, *(f"--torchao-config {name}" for name in wide)]
    if checkpoint.method != config.METHOD:
        return []
    narrow = any(scheme.bits <= prefill.MAX_BITS for scheme in config.schemes_of(checkpoint))
    return prefill.variants("--plugin torchao", device) if narrow else ["--plugin torchao"]


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    if checkpoint := _checkpoint(settings):
        schemes = config.schemes_of(checkpoint)
        if settings.get("torchao_config") and {_scheme(settings)} != schemes:
            raise AccelError(
                f"This checkpoint is already in {' and '.join(sorted(map(str, schemes)))}. Drop "
                f"--torchao-config {_scheme(settings)}, or use the 16-bit checkpoint."
            )
    else:
        schemes = {scheme := _scheme(settings)}
        check_unquantized("torchao", str(scheme), engine)
    check_16_bits("The torchao plugin", engine)
    prefill.check(settings, engine, [scheme.bits for scheme in schemes])
    if engine.deterministic:
        raise AccelError(
            "The torchao plugin picks its kernel by batch size, so results vary slightly with the "
            "batch. Drop --enable-deterministic-inference."
        )
    for scheme in schemes:
        if scheme.values == "fp8" and scheme.rounds_input:
            for problem in device_problems(engine.device, *FOR_FP8_ACTIVATIONS):
                raise AccelError(f"{scheme} cannot run. {problem} fp8wo needs only 8.0.")


@hookimpl
def accel_linear(settings: Settings, layer: LinearLayer) -> LinearImplementation | LeftAlone:
    from sglang_accel_plugins.quant.layers.base import NARROWEST, new_linear

    if layer.inputs < NARROWEST or not layer.outputs:
        return LeftAlone(f"fewer than {NARROWEST} inputs")
    if layer.device.type == "cuda" and layer.dtype.itemsize != 2:
        return LeftAlone("the model keeps it in 32 bits")
    return new_linear(layer, _scheme(settings), prefill.in_fp8(settings))


@hookimpl
def accel_weights(
    files: Sequence[str], tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterable[tuple[str, torch.Tensor | EncodedWeight]]:
    from sglang_accel_plugins.quant.formats.torchao.tensors import regroup

    return regroup(files, tensors)


@hookimpl
def accel_stored_linear(settings: Settings, layer: LinearLayer) -> StoredLinear:
    from sglang_accel_plugins.quant.layers.checkpoint import SavedLinear

    checkpoint = _checkpoint(settings)
    assert checkpoint is not None
    return SavedLinear(layer, checkpoint, prefill.in_fp8(settings))


@hookimpl
def accel_warm_up(settings: Settings, engine: EngineInfo, linears: Sequence[Any]) -> dict[str, Any]:
    from sglang_accel_plugins.quant.layers.wna16 import PackedLinear, summarize

    if _checkpoint(settings):
        linears = [part for linear in linears for part in linear.parts.values()]
    details = {
        "scheme": "+".join(sorted({str(linear.scheme) for linear in linears})) or "none",
        **summarize([linear for linear in linears if isinstance(linear, PackedLinear)]),
    }
    if engine.device != "cuda":
        return details
    from sglang_accel_plugins.torchao.warm_up import warm_up

    return details | warm_up(linears)
