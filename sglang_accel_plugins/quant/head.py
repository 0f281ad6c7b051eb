"""`--quantize-head`, which all plugins that hold weights share."""

from sglang_accel_plugins.layer_types import HeadLayer, LinearImplementation
from sglang_accel_plugins.settings import QUANTIZE_HEAD, Option

OPTION = Option(
    QUANTIZE_HEAD,
    "Hold the model's head in 8 bits, so that each decode step reads less. It is for a "
    "--torchao-config, or a checkpoint that a plugin serves.",
    bool,
    for_checkpoints=True,
)


def also(variants: list[str]) -> list[str]:
    """For `compare`: these, and the last of them with an 8-bit head."""
    return [*variants, *(f"{flags} {OPTION.flag}" for flags in variants[-1:])]


def new(layer: HeadLayer) -> LinearImplementation:
    from sglang_accel_plugins.quant.layers.head import QuantizedHead

    return QuantizedHead(layer)
