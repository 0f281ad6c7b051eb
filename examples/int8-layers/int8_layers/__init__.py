"""Keeps the layers that `--int8-layers` names in 8 bits."""

from fnmatch import fnmatch

from sglang_accel_plugins import (
    AccelError,
    EngineInfo,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    Option,
    Settings,
    hookimpl,
)


@hookimpl
def accel_options() -> list[Option]:
    return [Option("int8_layers", "Keep the layers that match a glob, such as '*.mlp.*', in int8.")]


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    return settings.get("int8_layers") is not None


@hookimpl
def accel_check(engine: EngineInfo) -> None:
    if engine.quantization:
        raise AccelError("--int8-layers needs a 16-bit model, and this one is already quantized.")


@hookimpl
def accel_linear(settings: Settings, layer: LinearLayer) -> LinearImplementation | LeftAlone:
    from int8_layers.linear import Int8Linear  # Only now, since it imports torch.

    pattern = settings.get("int8_layers", "*")
    return Int8Linear(layer) if fnmatch(layer.name, pattern) else LeftAlone(f"not {pattern}")
