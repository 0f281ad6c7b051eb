"""Quantizing, packing and the reference GEMM."""

import itertools

import pytest
import torch

from sglang_accel_plugins.kernels.wna16 import reference as packed
from sglang_accel_plugins.quant.algorithms import on_load
from tests.support import reference
from tests.support.layers import packed_linear, relative_error


@pytest.mark.parametrize(
    ("packing", "words"),
    [(8, [0x21, 0x43, 0x65, 0xF7]), (16, [0x4321, 0xF765 - 2**16]), (32, [0xF7654321 - 2**32])],
)
def test_low_bits_come_first(packing, words):
    codes = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 15]], dtype=torch.uint8)
    assert packed.pack(codes, 4, packing)[:, 0].tolist() == words


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("packing", "bits", "group"), list(itertools.product((8, 16, 32), (4, 8), (32, 128, None)))
)
def test_weights_are_those_of_torchao(packing, bits, group, dtype):
    linear, weight = packed_linear(f"gemlite-{packing}-{bits}-{group}", 48, 384, dtype)
    assert torch.equal(packed.dequantize(linear.weight).T, reference.hqq(weight, bits, group))
    assert linear.weight.words.nbytes == 48 * 384 * bits // 8
    assert linear.note is None


def test_three_rows_at_depth_4160():
    linear, weight = packed_linear("gemlite-4-64", 64, 4160)
    x, bias = torch.randn(3, 4160), torch.randn(64)
    assert relative_error(linear.apply(x, bias), x @ reference.hqq(weight, 4, 64).T + bias) < 1e-6


@pytest.mark.parametrize(
    ("scheme", "outputs", "inputs", "note"),
    [
        ("gemlite-8-128", 16, 576, "group 64, since 128 does not divide 576"),
        ("gemlite-8-None", 21, 50, "21x50 padded to 32x64"),
        ("gemlite-8-64", 16, 70, "16x70 padded to 16x96 and group 32, since 64 does not divide 96"),
    ],
)
def test_odd_widths_are_right_and_reported(scheme, outputs, inputs, note):
    linear, weight = packed_linear(scheme, outputs, inputs)
    x, bias = torch.randn(2, 5, inputs), torch.randn(outputs)
    assert linear.note == note
    assert relative_error(linear.apply(x, bias), x @ weight.T + bias) < 0.01
    assert linear.apply(x[:0], None).shape == (0, 5, outputs)


def test_slabs_land_in_their_own_columns(monkeypatch):
    monkeypatch.setitem(on_load._SLABS, "hqq", 7 * 64)
    monkeypatch.setattr(packed, "_REFERENCE_SLAB", 5 * 64)
    linear, weight = packed_linear("gemlite-8-64", 32, 64)
    assert relative_error(linear.apply(torch.eye(64), None), weight.T) < 0.01


def test_constant_groups_stay_finite():
    linear, _ = packed_linear("gemlite-4-64", 16, 64, torch.float16)
    weight = torch.linspace(-8, 7, 16, dtype=torch.float16)[:, None].expand(16, 64)
    linear.load(0, weight)
    torch.testing.assert_close(packed.dequantize(linear.weight).T, weight)
