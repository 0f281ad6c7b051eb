"""What the hooks of every weight plugin do.

Every engine imports this module, so whatever needs torch is imported inside a function.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    Count,
    EngineInfo,
    ExpertsImplementation,
    ExpertsLayer,
    HeadLayer,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    ModelFiles,
    Settings,
    StoredLinear,
)
from sglang_accel_plugins.core.requirements import (
    check_16_bits,
)
from sglang_accel_plugins.quant import calibration, prefill
from sglang_accel_plugins.quant.formats import fp8_source
from sglang_accel_plugins.quant.formats.base import Format, SavedWeight, Tensors, Weights
from sglang_accel_plugins.quant.scheme import Scheme

TO_QUANTIZE = {"torchao": ">=0.18,<0.19"}
"""As in the extras. We use torchao's private HQQ solver."""
TO_MULTIPLY = {"triton": ">=3.6"}
_MIN_INPUTS = 32
_AGAIN = 4
"""The bits to which FP8 is quantized again. At 8, that would only add error."""


class Formats:
    """The checkpoint formats that a plugin serves."""

    def __init__(self, *formats: Format) -> None:
        self._by_method = {each.method: each for each in formats}

    def describe(self, files: ModelFiles) -> Checkpoint | None:
        return next(filter(None, (each.describe(files) for each in self._by_method.values())), None)

    def own(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """The checkpoint, if it is in one of the formats."""
        return checkpoint if checkpoint and checkpoint.method in self._by_method else None

    def read(self, settings: Settings, files: Sequence[str], tensors: Tensors) -> Weights:
        assert settings.checkpoint is not None
        return self._by_method[settings.checkpoint.method].read(settings.checkpoint, files, tensors)

    def new_linear(self, settings: Settings, layer: LinearLayer) -> StoredLinear:
        from sglang_accel_plugins.quant.layers.checkpoint import CheckpointLinear

        assert settings.checkpoint is not None
        scheme_for = self._by_method[settings.checkpoint.method].scheme_for
        by_name = functools.partial(scheme_for, settings.checkpoint)
        return CheckpointLinear(layer, by_name, prefill.in_fp8(settings))

    def new_experts(
        self, settings: Settings, layer: ExpertsLayer
    ) -> ExpertsImplementation | LeftAlone:
        from sglang_accel_plugins.quant.layers.checkpoint_experts import CheckpointExperts, widest

        assert settings.checkpoint is not None
        scheme_for = self._by_method[settings.checkpoint.method].scheme_for
        schemes = {each.scheme for each in layer.stored or () if isinstance(each, SavedWeight)}
        by_name = f"{layer.name}.0.down_proj"
        scheme = widest(schemes) if schemes else scheme_for(settings.checkpoint, by_name)
        if scheme is None:
            return LeftAlone("MoE experts stay 16-bit unless they all have one scheme")
        if scheme.group and layer.intermediate % _MIN_INPUTS:
            return LeftAlone("MoE experts stay 16-bit where a rank's part ends inside a group")
        return CheckpointExperts(layer, scheme, prefill.in_fp8(settings))


def check(plugin: str, settings: Settings, engine: EngineInfo, schemes: Collection[Scheme]) -> None:
    check_16_bits(f"The {plugin} plugin", engine)
    prefill.check(settings, engine, [scheme.bits for scheme in schemes])
    if engine.deterministic:
        raise AccelError(
            f"The {plugin} plugin picks its kernel by batch size, so results vary slightly with "
            f"the batch. Drop --enable-deterministic-inference, or use --no-plugin {plugin}."
        )


def check_unquantized(plugin: str, scheme: Scheme, engine: EngineInfo) -> None:
    """For quantizing on load."""
    if engine.quantization:
        raise AccelError(
            f"{scheme} needs 16-bit weights{' or FP8 ones' * (scheme.bits == _AGAIN)}, but this "
            "model is already quantized "
            f"({engine.quantization}). Use the 16-bit checkpoint without --quantization, "
            f"or serve this one with --no-plugin {plugin}."
        )


def source(scheme: Scheme, files: ModelFiles) -> Checkpoint | None:
    return fp8_source.describe(files) if scheme.bits == _AGAIN else None


def read_source(source: Checkpoint, engine: EngineInfo, tensors: Tensors) -> Iterable[Any]:
    import torch

    # With its index, since a loader's threads do not know the rank's GPU.
    device = torch.empty(0, device=engine.device).device
    return fp8_source.read(source, tensors, engine.dtype, device)


def on_load(
    settings: Settings, engine: EngineInfo, layer: LinearLayer, scheme: Scheme
) -> LinearImplementation | LeftAlone:
    """A layer that quantizes its weight as it loads."""
    from sglang_accel_plugins.quant.layers.select import new_linear

    if layer.inputs < _MIN_INPUTS or not layer.outputs:
        return LeftAlone(f"fewer than {_MIN_INPUTS} inputs")
    if layer.device.type == "cuda" and layer.dtype.itemsize != 2:
        return LeftAlone("the model keeps it in 32 bits")
    # Tuning and timing need the kernels that real weights would get.
    pretends = engine.is_dummy and scheme.smooths and not calibration.is_off(settings)
    return new_linear(layer, scheme, prefill.in_fp8(settings), engine.calibrates or pretends)


def experts_on_load(
    settings: Settings, engine: EngineInfo, layer: ExpertsLayer, scheme: Scheme
) -> ExpertsImplementation | LeftAlone:
    from sglang_accel_plugins.quant.layers.experts import Wna16Experts

    if layer.device.type == "cuda" and layer.dtype.itemsize != 2:
        return LeftAlone("the model keeps it in 32 bits")
    experts = Wna16Experts(layer, scheme, prefill.in_fp8(settings))
    experts.awaits_statistics = engine.calibrates
    return experts


def warm_up(
    plugin: str,
    engine: EngineInfo,
    linears: Sequence[Any],
    experts: Sequence[Any],
    with_gemlite: bool = False,
) -> dict[str, Any]:
    """Returns keys for the report."""
    parts = [part for each in linears for part in getattr(each, "parts", {0: each}).values()]
    heads = [part for part in parts if isinstance(part.layer, HeadLayer)]
    schemes = {str(part.scheme) for part in (*parts, *experts) if part not in heads}
    details = {
        "scheme": "+".join(sorted(schemes)) or "none",
        "fp8_prefill": Count(sum(part.fp8_prefill for part in (*parts, *experts))),
        "fused_norms": Count(sum(part.has_norm for part in parts)),
        "fused_activations": Count(sum(part.has_gate for part in parts)),
    }
    if experts:
        details["expert_layers"] = Count(len(experts))
    if heads:
        details["quantized_head"] = Count(len(heads))
    if any(not isinstance(each, StoredLinear) and each.scheme.is_calibrated for each in linears):
        details["calibration"] = "none"  # The host replaces this with how it went.
    if engine.device != "cuda":
        return details
    from sglang_accel_plugins.quant.layers import experts_warm_up, warm_up

    experts_warm_up.warm_up(plugin, experts)
    return details | warm_up.warm_up(plugin, parts, with_gemlite)
