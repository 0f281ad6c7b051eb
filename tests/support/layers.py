import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.linear import GemliteLinear
from sglang_accel_plugins.gemlite.scheme import Scheme
from sglang_accel_plugins.torchao.linear import new_linear
from sglang_accel_plugins.torchao.scheme import SCHEMES


def packed_linear(scheme, outputs, inputs, dtype=torch.float32, device="cpu"):
    """A layer loaded with random weights, and those weights."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, dtype=dtype, device=device) / inputs**0.5
    described = LinearLayer("layer", inputs, (outputs,), dtype, torch.device(device))
    linear = GemliteLinear(described, Scheme.parse(scheme))
    linear.load(0, weight)
    return linear, weight


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def torchao_linear(scheme, outputs, inputs, dtype=torch.float32, device="cpu"):
    """A layer loaded with random weights whose rows differ in size, and those weights."""
    torch.manual_seed(0)
    sizes = (0.1 + torch.rand(outputs, 1, device=device)) / inputs**0.5
    weight = (torch.randn(outputs, inputs, device=device) * sizes).to(dtype)
    described = LinearLayer("layer", inputs, (outputs,), dtype, torch.device(device))
    linear = new_linear(described, SCHEMES[scheme])
    linear.load(0, weight)
    return linear, weight
