"""Layers that are quantized on load, beside torchao on the CPU."""

import pytest
import torch
from torch._inductor import config as inductor

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.quant.algorithms import on_load
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.layers import packing
from sglang_accel_plugins.torchao import parse
from tests.support import schemes
from tests.support.layers import relative_error, torchao_linear

every_scheme = pytest.mark.parametrize("scheme", schemes.ALL)


def test_the_spellings_are_those_of_old_sglang():
    assert [str(parse(name)) for name in schemes.ALL] == list(SCHEMES)


@pytest.mark.parametrize("name", ["int4wo", "int4wo-48", "fp8dq", "fp8dq-per_col", "int8wo "])
def test_unknown_scheme_lists_the_valid_ones(name):
    with pytest.raises(AccelError, match=f"Unknown scheme '{name}'. .*int4wo-32.*fp8dq-per_row"):
        parse(name)


@every_scheme
def test_gemm_is_that_of_torchao(scheme):
    linear, weight = torchao_linear(scheme, 48, 512)
    x, bias = torch.randn(2, 5, 512), torch.randn(48)
    x[..., 7] *= 30
    expected = schemes.on_cpu(weight, scheme)(x)
    assert relative_error(linear.apply(x, bias) - bias, expected) < 1e-6
    assert relative_error(x @ weight.T, expected) > 3e-3
    assert linear.apply(x[:0], None).shape == (0, 5, 48)
    assert linear.note is None
    smoothing = 4 * weight.shape[1] * (scheme == "int8dq")
    assert linear.stored_bytes - smoothing <= weight.numel() * (0.75 if "int4" in scheme else 1.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", ["int8wo", "fp8wo"])
def test_16_bit_weights_are_those_of_torchao(scheme, dtype):
    linear, weight = torchao_linear(scheme, 48, 512, dtype)
    ours = linear.apply(torch.eye(512, dtype=dtype), None).T
    assert torch.equal(ours, schemes.quantized(weight, scheme).dequantize())


@every_scheme
def test_shapes_that_torchao_would_skip_are_quantized_too(scheme):
    linear, weight = torchao_linear(scheme, 21, 150)
    x = torch.randn(64, 150)
    assert 3e-3 < relative_error(linear.apply(x, None), x @ weight.T) < 0.11
    if "wo" in scheme:
        assert linear.note.startswith("21x150 padded to 32x160")


@every_scheme
def test_rows_of_zeros_give_zeros(scheme):
    """torchao's FP8 gives NaN for them."""
    linear, weight = torchao_linear(scheme, 16, 256)
    weight[3] = 0
    linear.load(0, weight)
    x = torch.randn(4, 256)
    x[2] = 0
    out = linear.apply(x, None)
    assert out.isfinite().all()
    assert out[:, 3].abs().max() < 1e-6
    assert not out[2].any()
    assert not linear.apply(x * 0, None).any()


@pytest.mark.parametrize("scheme", ["int8wo", "fp8wo", "int8dq", "fp8dq-per_tensor"])
def test_slabs_change_nothing(scheme, monkeypatch):
    x = torch.randn(3, 64)
    whole = torchao_linear(scheme, 32, 64)[0].apply(x, None)
    monkeypatch.setitem(on_load._SLABS, "torchao", 7 * 64)
    monkeypatch.setattr(packing, "_SLAB", 3 * 64)
    assert torch.equal(torchao_linear(scheme, 32, 64)[0].apply(x, None), whole)


def test_scale_that_fp16_cannot_hold():
    linear, _ = torchao_linear("fp8wo", 16, 64, torch.float16)
    with pytest.raises(AccelError, match=r"layer has scales beyond torch\.float16"):
        linear.load(0, torch.full((16, 64), 1e6))


def test_inductor_settings_stay_as_they_are():
    before = inductor.get_config_copy(), torch.get_float32_matmul_precision()
    for scheme in schemes.ALL:
        torchao_linear(scheme, 16, 256)[0].apply(torch.randn(2, 256), None)
    assert (inductor.get_config_copy(), torch.get_float32_matmul_precision()) == before
