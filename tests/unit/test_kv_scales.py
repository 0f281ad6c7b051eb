"""The checks on KV-cache scales. tests/engine and tests/gpu have the host's attention layers."""

from types import SimpleNamespace

import pytest
import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.host.kv_scales import KvScales


def load(**values):
    layer = SimpleNamespace(k_scale=torch.tensor(-1.0), v_scale=torch.tensor(-1.0))
    scales = KvScales({"self_attn.attn": layer}, None)
    for name, value in values.items():
        getattr(layer, name).weight_loader(getattr(layer, name), torch.tensor(value))
    scales.check_loaded()
    return scales, layer


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan, [1.0, 2.0]])
def test_bad_scale(value):
    with pytest.raises(AccelError, match=r"self_attn\.v_proj\.v_scale is .*one finite number"):
        load(k_scale=0.5, v_scale=value)


def test_missing_scale():
    with pytest.raises(AccelError, match=r"but no self_attn\.v_proj\.v_scale"):
        load(k_scale=0.5)


def test_a_checkpoint_without_any_means_one(caplog):
    scales, layer = load()
    assert scales.fit_to(torch.float8_e4m3fn) == 0
    assert (float(layer.k_scale), layer.v_scale_float) == (1, 1)
    assert "uses scales of 1" in caplog.text


@pytest.mark.parametrize(("cache", "used"), [(torch.float8_e4m3fn, 0.5), (torch.bfloat16, 1)])
def test_only_an_fp8_cache_is_scaled_also_after_an_update(cache, used):
    scales, layer = load(k_scale=0.5, v_scale=0.25)
    scales.fit_to(cache)
    layer.v_scale.weight_loader(layer.v_scale, torch.tensor(0.5))
    assert (float(layer.k_scale), float(layer.v_scale)) == (used, used)
