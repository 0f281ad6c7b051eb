import torch
from safetensors.torch import load_file

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.formats.torchao.tensors import read as read_tensors
from sglang_accel_plugins.quant.layers import warm_up as preparing
from sglang_accel_plugins.quant.layers.select import new_linear
from tests.support import models


def packed_linear(scheme, outputs, inputs, dtype=torch.float32, device="cpu", fp8_prefill=False):
    """A layer loaded with random weights, and those weights."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, dtype=dtype, device=device) / inputs**0.5
    described = LinearLayer("layer", inputs, (outputs,), dtype, torch.device(device))
    linear = new_linear(described, parse(scheme), fp8_prefill)
    linear.load(0, weight)
    return linear, weight


def warm_up(linears):
    return preparing.warm_up("tests", linears, with_gemlite=linears[0].scheme.quantizer == "hqq")


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def torchao_linear(scheme, outputs, inputs, dtype=torch.float32, device="cpu", fp8_prefill=False):
    """A layer loaded with random weights whose rows differ in size, and those weights."""
    torch.manual_seed(0)
    sizes = (0.1 + torch.rand(outputs, 1, device=device)) / inputs**0.5
    weight = (torch.randn(outputs, inputs, device=device) * sizes).to(dtype)
    described = LinearLayer("layer", inputs, (outputs,), dtype, torch.device(device))
    linear = new_linear(described, SCHEMES[scheme], fp8_prefill, calibrates=scheme == "int8dq")
    linear.load(0, weight)
    return linear, weight


def mlp(scheme, hidden, inner, *rest):
    """The gate and up, and the down of an MLP, not yet fused. `rest` is as for the two above."""
    make = packed_linear if scheme.startswith("gemlite") else torchao_linear
    return make(scheme, 2 * inner, hidden, *rest)[0], make(scheme, hidden, inner, *rest)[0]


def with_outliers(rows, width, dtype=torch.bfloat16, device="cuda"):
    x = torch.randn(rows, width, device=device) * (0.1 + torch.rand(rows, 1, device=device))
    x[:, 3::97] *= 12
    return x.to(dtype)


def decoded_int4_checkpoint(folder):
    """One of tests/int4-checkpoints as a model. tests/unit holds its weights to torchao's."""
    file = str(folder / "model.safetensors")
    model = models.llama(hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    weights = read_tensors([file], load_file(file).items())
    model.load_state_dict({n: w if torch.is_tensor(w) else w.decode() for n, w in weights})
    return model.requires_grad_(False)
