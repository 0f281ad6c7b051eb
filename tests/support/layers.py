import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.linear import PackedLinear
from sglang_accel_plugins.gemlite.scheme import Scheme


def packed_linear(scheme, outputs, inputs, dtype=torch.float32, device="cpu"):
    """A layer loaded with random weights, and those weights."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, dtype=dtype, device=device) / inputs**0.5
    described = LinearLayer("layer", inputs, (outputs,), dtype, torch.device(device))
    linear = PackedLinear(described, Scheme.parse(scheme))
    linear.load(0, weight)
    return linear, weight


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
