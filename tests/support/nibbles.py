"""A new checkpoint format, and a plugin that lists it: all that such a format has to add.

A weight is `nibbles`, two unsigned 4-bit codes in a byte, and `steps`, a scale for every 32 inputs.
"""

from sglang_accel_plugins import Checkpoint, hookimpl
from sglang_accel_plugins.quant import plugin
from sglang_accel_plugins.quant.formats.base import Format, SavedWeight
from sglang_accel_plugins.quant.formats.config import quantization_config
from sglang_accel_plugins.quant.scheme import Scheme

SCHEME = Scheme("nibbles", "uint", 4, 32)


class Nibbles(SavedWeight):
    @property
    def shape(self):
        return len(self.parts["nibbles"]), 2 * self.parts["nibbles"].shape[1]

    def unpack(self, device=None):
        import torch

        from sglang_accel_plugins.quant.matrix import QuantizedMatrix

        pairs, steps = self.parts["nibbles"], self.parts["steps"]
        codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
        return QuantizedMatrix(codes, steps, 32, -8 * steps)


def describe(files):
    config = quantization_config(files)
    return (
        Checkpoint("nibbles", "W4A16")
        if config and config.text("quant_method") == "nibbles"
        else None
    )


def read(checkpoint, files, tensors):
    waiting = {}
    for name, tensor in tensors:
        layer, _, part = name.rpartition(".")
        if part not in ("nibbles", "steps"):
            yield name, tensor
            continue
        weight = waiting.setdefault(layer, Nibbles(f"{layer}.weight", SCHEME))
        weight.add(part, tensor)
        if len(weight.parts) == 2:
            yield weight.name, waiting.pop(layer)


FORMATS = plugin.Formats(Format("nibbles", describe, read, lambda checkpoint, module: SCHEME))


@hookimpl
def accel_checkpoint(files):
    return FORMATS.describe(files)


@hookimpl
def accel_weights(settings, files, tensors):
    return FORMATS.read(settings, files, tensors)


@hookimpl
def accel_stored_linear(settings, layer):
    return FORMATS.new_linear(settings, layer)


@hookimpl
def accel_experts(settings, layer):
    return FORMATS.new_experts(settings, layer)


@hookimpl
def accel_warm_up(engine, linears, experts):
    return plugin.warm_up("nibbles", engine, linears, experts)
