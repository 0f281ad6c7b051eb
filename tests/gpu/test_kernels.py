"""Every kernel that may be chosen, against the PyTorch reference."""

import itertools

import pytest
import torch

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.wna16 import dequantize as dequantizing
from sglang_accel_plugins.kernels.wna16.cluster import Cluster
from sglang_accel_plugins.kernels.wna16.hopper import Hopper
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.ops.wna16_candidates import DEQUANTIZE, EDGES
from tests.support.every_kernel import check_every_kernel, offered, ours
from tests.support.layers import mlp, packed_linear

pytestmark = pytest.mark.gpu
DTYPES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("packing", "bits"), list(itertools.product((8, 16, 32), (4, 8))))
def test_every_format(packing, bits, dtype):
    linear, _ = packed_linear(f"gemlite-{packing}-{bits}-64", 512, 1536, dtype, "cuda")
    ran = check_every_kernel(linear.weight, (1, 3, 16, 31, 130))
    always = {"fused", "unpack", "gemlite-gemv", "gemlite-gemm"}
    assert ran == (ours(*always) if packing == 32 else always)


@pytest.mark.parametrize(
    ("scheme", "inner", "dtype"),
    [
        ("gemlite-4-64", 1088, torch.bfloat16),
        ("gemlite-8-4-64", 1088, torch.float16),
        ("int4wo-32", 96, torch.float16),
        ("int8wo", 544, torch.bfloat16),
    ],
    ids=str,
)
def test_gated_gemms(scheme, inner, dtype):
    gate_up, down = mlp(scheme, 1216, inner, dtype, "cuda")
    assert gate_up.fuse_gate(down)
    assert check_every_kernel(gate_up.weight, (1, 3, 16, 31, 33, 130, 561, 777)) >= {
        "fused",
        "unpack",
    }


@pytest.mark.parametrize(
    ("scheme", "outputs", "inputs"),
    [
        ("gemlite-4-64", 4096, 4160),
        ("gemlite-4-32", 16, 32),
        ("gemlite-4-64", 70000, 256),
        ("gemlite-16-4-32", 208, 640),
        ("gemlite-8-8-32", 272, 96),
        ("gemlite-4-256", 1040, 2048),
        ("gemlite-4-None", 256, 4160),
        ("gemlite-16-8-None", 48, 1056),
    ],
)
def test_odd_shapes_and_groups(scheme, outputs, inputs):
    linear, _ = packed_linear(scheme, outputs, inputs, torch.float16, "cuda")
    assert len(check_every_kernel(linear.weight, (1, 3, 9, 32, 41, 65, 1025))) >= 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantizing_in_slabs_gives_the_exact_weights(dtype, monkeypatch):
    monkeypatch.setattr(dequantizing, "SCRATCH_LIMIT", 1 << 20)
    weight = packed_linear("gemlite-4-64", 1104, 1024, dtype, "cuda")[0].weight
    identity = torch.eye(1024, dtype=dtype, device="cuda")
    bias = torch.randn(1104, dtype=dtype, device="cuda")
    for kernel in DEQUANTIZE:
        assert torch.equal(kernel(identity, weight, None, None), dequantize(weight))
        assert torch.equal(kernel(identity * 0, weight, bias, None), bias.expand(1024, -1))


@pytest.mark.parametrize("m", [16, 32])
@pytest.mark.parametrize("name", ["fused", "cluster"])
def test_split_k_adds_up_the_same_every_time(name, m):
    if name not in ours("fused"):
        pytest.skip("needs a Hopper GPU")
    weight = packed_linear("gemlite-4-64", 1024, 4096, torch.bfloat16, "cuda")[0].weight
    kernel = max((k for k in offered(weight)[m] if k.name == name), key=lambda k: k.split_k)
    assert kernel.split_k > 1
    x, counters = (
        torch.randn(2, 13, 4096, dtype=torch.bfloat16, device="cuda"),
        new_tile_counters("cuda"),
    )
    results = torch.stack([kernel(x[turn % 2], weight, None, counters) for turn in range(1000)])
    assert (results.unflatten(0, (-1, 2)) == results[:2]).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("scheme", "in_fp8"), [("int4wo-64", False), ("int4wo-64", True), ("fp8wo", False)]
)
def test_last_wave_in_smaller_tiles(scheme, in_fp8, gated):
    if not gpu.is_hopper():
        pytest.skip("needs a Hopper GPU")
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    gate_up, down = mlp(scheme, 256, (sms // 4 + 9) * 64, torch.bfloat16, "cuda", in_fp8)
    assert not gated or gate_up.fuse_gate(down)
    weight = gate_up.weight
    waves = [kernel for kernel in offered(weight)[1024] if kernel.name == "hopper-waves"]
    assert [kernel.block_m for kernel in waves] == [256, 288, 320]
    for kernel in waves:
        tall = kernel.block_m
        counts = (3 * tall + 9, 4 * tall, tall + 44)
        check_every_kernel(weight, counts, [kernel])
        heights = [[part.block_m for part, _ in kernel.launches(weight, n)] for n in counts]
        assert heights == [[tall, tall // 2], [tall, tall // 2], [tall]]
        cluster = Cluster(tall, 128, 128 if in_fp8 else 64, 8, 1, 1)
        check_every_kernel(weight, counts, [cluster])
        assert [len(cluster.launches(n, weight.n, sms)) for n in counts] == [2, 2, 1]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("in_fp8", [False, True])
def test_many_tall_tiles_for_each_sm(in_fp8, gated):
    """Their results pass through the ring, whether it is long or short. The last ends past N."""
    if not gpu.is_hopper():
        pytest.skip("needs a Hopper GPU")
    gate_up, down = mlp("gemlite-4-64", 640, 20000, torch.bfloat16, "cuda", in_fp8)
    assert not gated or gate_up.fuse_gate(down)
    depth = 256 if in_fp8 else 128
    kernels = [Cluster(128, 128, depth, 8, 1, 1), Cluster(368, 128, depth, 8, 1, 1)]
    check_every_kernel(gate_up.weight, (129, 1501), kernels)


@pytest.mark.parametrize("in_fp8", [False, True])
def test_kernels_that_only_stored_plans_name(in_fp8):
    if not gpu.is_hopper():
        pytest.skip("needs a Hopper GPU")
    weight = packed_linear("gemlite-4-64", 1040, 2112, torch.bfloat16, "cuda", in_fp8)[0].weight
    for height, split_k in [(64, 3), (160, 1), *([] if in_fp8 else [(16, 4), (48, 2)])]:
        kernel = Hopper(height, 64, 128, 4, 4, split_k, 128)
        check_every_kernel(weight, (max(height - 3, 129 * in_fp8), 2 * height + 1), [kernel])


@pytest.mark.parametrize("in_fp8", [False, True])
def test_tiles_that_end_past_the_last_row(in_fp8):
    """They move up, and repeat rows."""
    weight = packed_linear("gemlite-4-64", 512, 1024, torch.bfloat16, "cuda", in_fp8)[0].weight
    counts = [edge + step for edge in EDGES[1:] for step in (-1, 1)]
    counts = [rows for rows in counts if rows > MAX_16_BIT_TOKENS or not in_fp8]
    assert check_every_kernel(weight, counts) >= ours("unpack")
