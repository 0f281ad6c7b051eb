"""One FP8 layer of the plugin, loaded without an engine."""

import torch

from sglang_accel_plugins import Checkpoint, LinearLayer, StoredMatrix
from sglang_accel_plugins.quant.layers.w8a8 import Fp8Linear
from tests.support import fp8

INPUT_SCALE = 0.02


def new_linear(algorithm, inputs, shards, dtype=torch.float32, device="cpu"):
    layer = LinearLayer("layer", inputs, shards, dtype, torch.device(device))
    return Fp8Linear(layer, Checkpoint("modelopt", algorithm, group_size=128))


def loaded_linear(algorithm, inputs, shards, dtype=torch.float32, device="cpu"):
    """The layer with random weights, each shard at another scale, and those weights in fp64."""
    torch.manual_seed(0)
    linear, weights, first = new_linear(algorithm, inputs, shards, dtype, device), [], 0
    for number, count in enumerate(shards):
        sizes = torch.rand(count, 1, device=device) * (0.5 + torch.rand(inputs, device=device))
        weight = torch.randn(count, inputs, device=device) * sizes * (number + 1) / inputs**0.5
        scale = fp8.weight_scale(weight, algorithm)
        codes = fp8.to_fp8(weight, fp8.spread(scale, weight.shape))
        rows = torch.arange(count)
        matrix = StoredMatrix(f"shard{number}", (count, inputs), first + rows, rows, 0)
        linear.load(first, codes)
        linear.load_scale(matrix, "weight_scale", scale.cpu())
        if algorithm == fp8.STATIC:
            linear.load_scale(matrix, "input_scale", torch.tensor(INPUT_SCALE))
        weights.append(codes.double() * fp8.spread(scale, weight.shape))
        first += count
    return linear, torch.cat(weights)
