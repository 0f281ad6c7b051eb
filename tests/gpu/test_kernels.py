"""Every kernel that tuning may choose, against the PyTorch reference."""

import itertools

import pytest
import torch

from sglang_accel_plugins.gemlite.plans import CHOICES
from sglang_accel_plugins.kernels import unpack
from sglang_accel_plugins.kernels.fused import new_arrivals
from sglang_accel_plugins.kernels.packed import dequantize, reference_product
from sglang_accel_plugins.products.plans import spell
from tests.support.layers import packed_linear, relative_error

pytestmark = pytest.mark.gpu
DTYPES = [torch.float16, torch.bfloat16]


def check_every_kernel(weight, row_counts, choices=CHOICES):
    """Returns the kinds of kernel that ran."""
    dtype, arrivals, ran = weight.affine.dtype, new_arrivals("cuda"), set()
    for rows in row_counts:
        x = torch.randn(rows, weight.depth, dtype=dtype, device="cuda")
        x[:, 5] *= 50
        bias = torch.randn(weight.width, dtype=dtype, device="cuda") if rows % 2 else None
        expected = reference_product(x, weight, bias)
        bucket = next((top for top in choices if top >= rows), max(choices))
        for kernel in choices[bucket]:
            if kernel.fits(weight, bucket):
                torch.full_like(expected, torch.nan)  # The next result gets this memory.
                error = relative_error(kernel(x, weight, bias, arrivals), expected)
                assert error < torch.finfo(dtype).eps, (spell(kernel), rows)
                ran.add(kernel.name)
    assert not arrivals.any()
    return ran


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("packing", "bits"), list(itertools.product((8, 16, 32), (2, 4, 8))))
def test_every_format(packing, bits, dtype):
    linear, _ = packed_linear(f"gemlite-{packing}-{bits}-64", 512, 1536, dtype, "cuda")
    ran = check_every_kernel(linear.weight, (1, 3, 16, 31, 130))
    assert ran == {"fused", "unpack", "gemlite-gemv", "gemlite-gemm"}


@pytest.mark.parametrize(
    ("scheme", "outputs", "inputs"),
    [
        ("gemlite-4-64", 4096, 4160),
        ("gemlite-4-32", 16, 32),
        ("gemlite-2-32", 208, 640),
        ("gemlite-8-8-32", 272, 96),
        ("gemlite-4-256", 1040, 2048),
        ("gemlite-4-None", 256, 4160),
        ("gemlite-16-8-None", 48, 1056),
    ],
)
def test_odd_shapes_and_groups(scheme, outputs, inputs):
    linear, _ = packed_linear(scheme, outputs, inputs, torch.float16, "cuda")
    assert len(check_every_kernel(linear.weight, (1, 3, 9, 32, 65, 1025))) >= 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unpacking_in_slabs_gives_the_exact_weights(dtype, monkeypatch):
    monkeypatch.setattr(unpack, "SCRATCH_LIMIT", 1 << 20)
    weight = packed_linear("gemlite-4-64", 1104, 1024, dtype, "cuda")[0].weight
    identity = torch.eye(1024, dtype=dtype, device="cuda")
    bias = torch.randn(1104, dtype=dtype, device="cuda")
    for kernel in CHOICES[1024]:
        assert torch.equal(kernel(identity, weight, None, None), dequantize(weight))
        assert torch.equal(kernel(identity * 0, weight, bias, None), bias.expand(1024, -1))


def test_shared_tiles_add_up_the_same_every_time():
    weight = packed_linear("gemlite-4-64", 4096, 4096, torch.bfloat16, "cuda")[0].weight
    kernel = max(CHOICES[16], key=lambda kernel: getattr(kernel, "splits", 0))
    x, arrivals = (
        torch.randn(2, 13, 4096, dtype=torch.bfloat16, device="cuda"),
        new_arrivals("cuda"),
    )
    results = torch.stack([kernel(x[turn % 2], weight, None, arrivals) for turn in range(1000)])
    assert (results.unflatten(0, (-1, 2)) == results[:2]).all()
