"""Give the host's norms and activations to the flashinfer plugin, without an engine."""

import contextlib
import copy
from importlib import metadata

import torch
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

from sglang_accel_plugins import EngineInfo, Settings
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.host.layers import norm_act


def slow_at_few_tokens():
    return Version(metadata.version("flashinfer-python")) < Version("0.7.7")


def plug(model, device, dtype):
    """Returns the report."""
    settings = Settings(("flashinfer",))
    engine = EngineInfo(device, dtype, None, False)
    active = ActivePlugins(manager.installed().select(settings), settings, engine)
    norm_act.hand_over(model, active)
    active.warm_up()
    return active.report()["flashinfer"]


def plugged(layer, device, dtype, weight_dtype=None):
    """The layer with a random weight on the plugin, and the host's PyTorch code for it in fp32."""
    torch.manual_seed(0)
    layer = layer.to(device, weight_dtype or dtype)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    exact = copy.deepcopy(layer).float().requires_grad_(False)
    assert plug(torch.nn.Sequential(layer), device, dtype)["layers"] == 1
    return layer, lambda *tensors: exact.forward_native(*(tensor.float() for tensor in tensors))


@contextlib.contextmanager
def operators():
    """Yields a list that fills with the names of our operators as they are called."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "sglang_accel":
                names.append(operator.name().removeprefix("sglang_accel::flashinfer_"))
            return operator(*arguments, **keywords or {})

    with torch.no_grad(), Recorder():
        yield names


def assert_rounded(result, exact, dtype, slack=0.0):
    """Each value is within one rounding to `dtype`, and fp32's own error."""
    assert (result.dtype, result.shape) == (dtype, exact.shape)
    bound = (torch.finfo(dtype).eps / 2 + 1e-5) * exact.abs() + 1e-5 + slack
    assert ((result.float() - exact).abs() <= bound).all()
