"""Layers with random packed weights. Speed does not depend on how well they were quantized."""

import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.quant.layers.wna16 import Wna16Linear
from sglang_accel_plugins.quant.matrix import QuantizedMatrix

LLAMA_3_8B = (4096, 14336, 32, 8)  # hidden size, MLP size, heads, key-value heads
LLAMA_3_70B = (8192, 28672, 64, 8)
QWEN_2_5_7B = (3584, 18944, 28, 4)


def layer_shapes(hidden: int, mlp: int, heads: int, kv_heads: int, ranks: int = 1) -> list:
    """(outputs, inputs) of qkv, o, gate and up, and down on one rank. Heads have 128 dimensions."""
    q, kv = heads // ranks * 128, max(1, kv_heads // ranks) * 128
    return [(q + 2 * kv, hidden), (hidden, q), (2 * mlp // ranks, hidden), (hidden, mlp // ranks)]


def random_linear(scheme, outputs, inputs, gated=False, fp8_prefill=False, dtype=torch.bfloat16):
    def new(outputs, inputs):
        layer = LinearLayer("", inputs, (outputs,), dtype, torch.device("cuda"))
        return Wna16Linear(layer, parse(scheme), fp8_prefill)

    linear = new(outputs, inputs)
    levels, groups = 2**linear.weight.bits, len(linear.weight.affine)
    for first in range(0, outputs, 4096):
        count = min(4096, outputs - first)
        codes = torch.randint(levels, (count, inputs), dtype=torch.uint8, device="cuda")
        scale = torch.empty(count, groups, device="cuda").uniform_(0.05 / levels, 0.1 / levels)
        linear.store(first, QuantizedMatrix(codes, scale, linear.group, scale * (1 - levels) / 2))
    if gated:
        assert linear.fuse_gate(new(16, outputs // 2))
    return linear
