"""Random packed weights. Speed does not depend on how well they were quantized."""

import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.linear import GemliteLinear
from sglang_accel_plugins.gemlite.scheme import Scheme
from sglang_accel_plugins.kernels.packed import PackedWeight


def random_weight(scheme: str, outputs: int, inputs: int) -> PackedWeight:
    layer = LinearLayer("", inputs, (outputs,), torch.bfloat16, torch.device("cuda"))
    weight = GemliteLinear(layer, Scheme.parse(scheme)).weight
    weight.words.view(torch.uint8).random_()
    scale, offset = weight.affine.unbind(-1)
    scale.uniform_(0.5, 1).mul_(0.1 / 2**weight.bits)
    offset.copy_(scale * (1 - 2**weight.bits) / 2)
    return weight


def layer_shapes(hidden: int, mlp: int, heads: int, kv_heads: int, ranks: int = 1) -> list:
    """(outputs, inputs) of qkv, o, gate and up, and down on one rank. Heads have 128 dimensions."""
    q, kv = heads // ranks * 128, max(1, kv_heads // ranks) * 128
    return [(q + 2 * kv, hidden), (hidden, q), (2 * mlp // ranks, hidden), (hidden, mlp // ranks)]


LLAMA_3_8B = (4096, 14336, 32, 8)
