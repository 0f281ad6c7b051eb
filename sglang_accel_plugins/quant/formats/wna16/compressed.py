"""The config of compressed-tensors, which that library reads. SGLang brings it."""

from dataclasses import replace
from typing import Any

from sglang_accel_plugins import Checkpoint
from sglang_accel_plugins.errors import explain
from sglang_accel_plugins.quant.formats.config import Section
from sglang_accel_plugins.quant.formats.wna16 import rules
from sglang_accel_plugins.quant.formats.wna16.rules import NotServed, Rules, Storage

METHOD = "compressed-tensors"
_PACKED = "pack-quantized"


def parse(config: Section) -> Any:
    try:
        from compressed_tensors.quantization import QuantizationConfig
    except ImportError:
        raise NotServed(
            "reading its config needs compressed-tensors, which SGLang brings"
        ) from None
    for key in ("sparsity_config", "transform_config"):
        if (own := config.section(key)) and own.content.get("format") != "dense":
            raise NotServed(f"it has a {key}")
    try:
        return QuantizationConfig.model_validate(config.content)
    except (ValueError, KeyError) as error:
        cause = " ".join(explain(error).split())
        raise NotServed(f"compressed-tensors cannot read its config ({cause:.300})") from None


def is_fp8(parsed: Any) -> bool:
    weights = [own.weights for own in parsed.config_groups.values() if own.weights]
    return bool(weights) and all((own.type, own.num_bits) == ("float", 8) for own in weights)


def describe(config: Section) -> Checkpoint:
    parsed = parse(config)
    from compressed_tensors.utils.match import match_name

    if is_fp8(parsed):
        return Checkpoint(METHOD, "FP8", not_served="its weights are FP8", opt_in=True)
    targets = {
        target: _storage(group, parsed.format)
        for group in parsed.config_groups.values()
        for target in group.targets
    }
    modules, ignored = list(targets.items()) if len(targets) > 1 else [], parsed.ignore or []
    default = targets.pop("Linear", None)
    # Names go before patterns, and those before classes, of which files have no record.
    overrides: list[tuple[str, Storage | None]] = [(name, None) for name in sorted(ignored)]
    overrides += sorted(targets.items(), key=lambda own: (own[0].startswith("re:"), own[0]))
    overrides += [("re:.*embed", targets["Embedding"])] if "Embedding" in targets else []
    for pattern in (name for name, _ in overrides if name.startswith("re:")):
        rules.checked_pattern(pattern.removeprefix("re:"))
    checkpoint = rules.summary(
        METHOD, Rules(default, tuple(overrides), match_name), ignored, modules
    )
    if not (cache := parsed.kv_cache_scheme):
        return checkpoint
    if (cache.type, cache.num_bits, cache.strategy) != ("float", 8, "tensor"):
        raise NotServed("its KV cache is not FP8 with one scale for each layer")
    return replace(checkpoint, kv_cache="FP8")


def _storage(group: Any, whole_format: str) -> Storage | None:
    if group.input_activations or group.output_activations:
        raise NotServed("it quantizes activations too, and the plugin's have 16 bits")
    if not (weights := group.weights):
        return None
    if (name := getattr(group.format, "value", group.format) or whole_format) != _PACKED:
        raise NotServed(f"its format is {name}, and the plugin reads {_PACKED}")
    if weights.type != "int" or weights.strategy not in ("group", "channel"):
        raise NotServed("its weights are not integers with a scale for each group or each channel")
    size = weights.group_size if weights.strategy == "group" else None
    moved = weights.actorder in ("group", "dynamic")
    return Storage("pack-quantized", weights.num_bits, size, weights.symmetric, moved)
