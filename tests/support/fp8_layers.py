"""One FP8 layer of the plugin, loaded without an engine."""

import torch

from sglang_accel_plugins import Checkpoint, LinearLayer
from sglang_accel_plugins.quant.formats import modelopt
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from tests.support import fp8

INPUT_SCALE = 0.02


def checkpoint(algorithm):
    return Checkpoint("modelopt", algorithm, group_size=128)


def loaded_linear(algorithm, inputs, shards, dtype=torch.float32, device="cpu"):
    """The layer with random weights, each shard at another scale, and those weights in fp64."""
    torch.manual_seed(0)
    layer = LinearLayer("layer", inputs, shards, dtype, torch.device(device))
    linear, weights, first = W8a8Linear(layer, modelopt.scheme_of(checkpoint(algorithm))), [], 0
    for number, count in enumerate(shards):
        sizes = torch.rand(count, 1, device=device) * (0.5 + torch.rand(inputs, device=device))
        weight = torch.randn(count, inputs, device=device) * sizes * (number + 1) / inputs**0.5
        scale = fp8.weight_scale(weight, algorithm)
        codes = fp8.to_fp8(weight, fp8.spread(scale, weight.shape))
        tensors = {
            "a.weight": codes,
            "a.weight_scale": scale,
            "a.input_scale": torch.tensor(INPUT_SCALE),
        }
        matrix = dict(modelopt.read(checkpoint(algorithm), (), tensors.items()))[
            "a.weight"
        ].unpack()
        linear.store(first, matrix.cut(torch.arange(count), 0, inputs, linear.group, layer.device))
        weights.append(codes.double() * fp8.spread(scale, weight.shape))
        first += count
    return linear, torch.cat(weights)
