"""A plugin from another package: it multiplies every `down_proj` by a factor."""

import torch

from sglang_accel_plugins import LeftAlone, LinearImplementation, Option, hookimpl


class Scaled(LinearImplementation):
    backend = "scaled"

    def __init__(self, layer, factor):
        self.weight = torch.empty(layer.outputs, layer.inputs, dtype=layer.dtype)
        self.factor = factor

    def load(self, first_output, weight):
        self.weight[first_output : first_output + len(weight)] = weight * self.factor

    def apply(self, x, bias):
        return torch.nn.functional.linear(x, self.weight, bias)


@hookimpl
def accel_options():
    return [Option("down_factor", "Scale down_proj by this, 1 being 100%.", float)]


@hookimpl
def accel_wanted(settings):
    return settings.get("down_factor") is not None


@hookimpl
def accel_linear(settings, layer):
    if layer.name.endswith("down_proj"):
        return Scaled(layer, settings.get("down_factor", 2))
    return LeftAlone("not a down_proj")
