"""Packed layers with the activation in them, and with FP8 for many rows."""

import pytest
import torch
from torch.nn import functional

from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.norm_act.reference import quantize_per_token
from sglang_accel_plugins.kernels.wna16 import reference
from sglang_accel_plugins.ops.checks import is_close
from tests.support.layers import mlp, packed_linear, relative_error, torchao_linear


@pytest.mark.parametrize("rows", [0, 3, 200])
@pytest.mark.parametrize("scheme", ["gemlite-8-4-64", "int4wo-32", "fp8wo"])
def test_fused_gate_changes_no_result(scheme, rows):
    gate_up, down = mlp(scheme, 64, 96, torch.float32, "cpu", True)
    x, bias = torch.randn(rows, 64), torch.randn(192)
    gate, up = gate_up.apply(x, bias).chunk(2, dim=1)
    assert gate_up.fuse_gate(down)
    torch.testing.assert_close(gate_up.apply(x, bias), functional.silu(gate) * up)


def test_update_of_a_fused_layer_across_both_shards():
    before, after = (mlp("gemlite-4-64", 64, 96, torch.float32, "cpu", True) for _ in range(2))
    update, x = 5 * torch.randn(100, 64), torch.randn(200, 64)
    before[0].load(50, update)
    assert all(gate_up.fuse_gate(down) for gate_up, down in (before, after))
    after[0].load(50, update)
    assert torch.equal(before[0].apply(x, None), after[0].apply(x, None))


def test_padded_and_unlike_layers_are_not_fused():
    gate_up, down = mlp("gemlite-4-64", 70, 40)
    assert gate_up.fuse_norm() is None
    assert not gate_up.fuse_gate(down)
    in_fp8, _ = torchao_linear("int4wo-32", 128, 64, torch.float32, "cpu", True)
    for scheme in ("int8wo", "int8dq"):
        assert not in_fp8.fuse_gate(torchao_linear(scheme, 64, 64, torch.float32, "cpu", True)[0])


@pytest.mark.parametrize(
    ("make", "scheme"), [(packed_linear, "gemlite-4-64"), (torchao_linear, "int4wo-32")]
)
def test_fp8_weights_have_four_right_bits_at_any_size(make, scheme):
    linear, weight = make(scheme, 16, 256, torch.float32, "cpu", True)
    weight *= torch.logspace(-4, 3, 16)[:, None]
    weight[3], weight[5, 7] = 0, 100 * weight[5].max()
    linear.load(0, weight)
    own = linear.weight
    wide = reference.dequantize(reference.PackedWeight(own.words, own.affine, own.bits, own.kind))
    assert (own.fp8_scales.frexp().mantissa == 0.5).all()
    # Half a step of FP8 and of fp16, or of FP8's subnormal numbers.
    limit = wide.abs() * (2**-4 + 2**-11) + own.fp8_scales * 2**-10
    assert ((reference.dequantize(own) - wide).abs() <= limit).all()
    assert 0.01 < relative_error(reference.dequantize(own), wide) < 0.04
    assert linear.stored_bytes == own.words.nbytes + own.affine.nbytes + 16 * 4


def test_codes_and_scales_share_one_tensor():
    carrier = torch.zeros(3, 32, dtype=fp8_tokens.CARRIER)
    codes, scales = fp8_tokens.parts(carrier)
    scales.copy_(torch.tensor([1, 10, 100]))
    codes.fill_(-2)
    assert fp8_tokens.values(carrier).tolist() == [[-2] * 32, [-20] * 32, [-200] * 32]


def test_start_up_check_tells_rounding_from_a_fault():
    exact = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    carrier = torch.zeros_like(exact, dtype=fp8_tokens.CARRIER)
    for part, values in zip(fp8_tokens.parts(carrier), quantize_per_token(exact), strict=True):
        part.copy_(values)
    assert is_close(carrier, exact)
    assert not is_close(carrier, exact * 1.05)
    assert is_close(exact.bfloat16(), exact)
    assert not is_close(exact.bfloat16(), exact * 1.005)
