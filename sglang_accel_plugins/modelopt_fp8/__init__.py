"""ModelOpt's FP8 checkpoints, served with every scale that they hold.

Every engine imports this module, so whatever needs torch is imported inside a hook.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    EngineInfo,
    LinearLayer,
    ModelFiles,
    Problem,
    Settings,
    StoredLinear,
    hookimpl,
)
from sglang_accel_plugins.core.requirements import check_16_bits, device_problems, library_problems
from sglang_accel_plugins.quant.formats.modelopt import config


def _checkpoint(settings: Settings) -> Checkpoint:
    checkpoint = settings.checkpoint
    if checkpoint is None or checkpoint.method != config.METHOD:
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
def accel_checkpoint(files: ModelFiles) -> Checkpoint | None:
    return config.read_checkpoint(files)


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    return settings.checkpoint is not None and settings.checkpoint.method == config.METHOD


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from library_problems({"triton": ">=3.6"} if device == "cuda" else {})
    yield from device_problems(device, (8, 9), "an L4, an RTX 40, an H100")


@hookimpl
def accel_variants(checkpoint: Checkpoint | None) -> list[str]:
    serves = checkpoint and checkpoint.method == config.METHOD and not checkpoint.not_served
    return ["--plugin modelopt-fp8"] if serves else []


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    _checkpoint(settings)
    check_16_bits("The modelopt-fp8 plugin", engine)
    if engine.deterministic:
        raise AccelError(
            "The modelopt-fp8 plugin picks its kernel by batch size, so it cannot serve "
            "--enable-deterministic-inference."
        )


@hookimpl
def accel_stored_linear(settings: Settings, layer: LinearLayer) -> StoredLinear:
    from sglang_accel_plugins.quant.layers.w8a8 import Fp8Linear

    return Fp8Linear(layer, _checkpoint(settings))


@hookimpl
def accel_warm_up(settings: Settings, engine: EngineInfo, linears: Sequence[Any]) -> dict[str, Any]:
    details = {"algorithm": _checkpoint(settings).algorithm}
    if engine.device != "cuda":
        return details
    from sglang_accel_plugins.modelopt_fp8.warm_up import warm_up

    return details | warm_up(linears)
