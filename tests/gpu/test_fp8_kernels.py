"""The FP8 kernels and the layer around them, against fp64."""

import pytest
import torch

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.w8a8 import reference
from sglang_accel_plugins.kernels.w8a8.cluster import Cluster
from sglang_accel_plugins.kernels.w8a8.gemm import Dequantize, Gated, ScaledMm, SplitK
from sglang_accel_plugins.ops.w8a8 import PLANS, Shape
from sglang_accel_plugins.ops.w8a8_candidates import candidates
from sglang_accel_plugins.quant.layers.warm_up import sample_call
from sglang_accel_plugins.tuning.plans import pick
from sglang_accel_plugins.utils import environment
from tests.support import fp8
from tests.support.every_kernel import forbid_compiling, ours
from tests.support.fp8_layers import INPUT_SCALE, loaded_linear
from tests.support.layers import warm_up

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.CACHE_DIR, str(tmp_path))


def with_outliers(rows, width, dtype):
    """Some lie beyond what the input scale covers."""
    x = torch.randn(rows, width, device="cuda", dtype=dtype)
    x[:, 3::97] *= 12
    return x


def assert_rounded(out, exact, adding=0.0):
    """Within one rounding of the exact value, plus what adding may lose."""
    limits = torch.finfo(out.dtype)
    allowed = (0.5001 * exact.abs() + 0.5 * limits.tiny) * limits.eps + adding
    excess = (out.double() - exact).abs() / allowed
    assert excess.max() <= 1, f"{float(excess.max())} times the allowed error"


def rounded_input(x, algorithm):
    """As the kernels round it, which `test_quantize` checks: FP8 values, and their scale."""
    if algorithm == fp8.PER_TOKEN:
        return launch.quantize_per_token(x)
    scale = torch.full((1,), INPUT_SCALE, device="cuda")
    return (launch.quantize_static(x, scale), scale) if algorithm == fp8.STATIC else (x, None)


def exact_input(x, algorithm):
    codes, scale = rounded_input(x.clone(memory_format=torch.contiguous_format), algorithm)
    return codes.double() * (1 if scale is None else scale.view(-1, 1))


def assert_gemm(out, x, algorithm, weight, kernel, bias=0):
    if kernel == Dequantize():
        weight = weight.float().to(x.dtype).double()
    x = exact_input(x, algorithm)
    # Adding loses a share of the size of each sum's own terms. FP8 tensor cores keep about 14 bits.
    terms = (x.square() @ weight.square().T).sqrt()
    assert_rounded(out, x @ weight.T + bias, terms * (1e-4 if algorithm == fp8.BLOCKS else 0.01))


@both_types
@pytest.mark.parametrize("width", [100, 3584, 14336])
def test_quantize(dtype, width):
    x, scale = with_outliers(5, width, dtype), torch.full((1,), INPUT_SCALE, device="cuda")
    x[2] = 0
    assert_rounded(launch.quantize_static(x, scale), (x.double() / scale).clamp(-448, 448))
    codes, scales = launch.quantize_per_token(x)
    largest = x.abs().amax(1).float() / 448
    torch.testing.assert_close(scales, largest, rtol=1e-6, atol=1e-29)
    assert_rounded(codes, x.double() / scales[:, None])


@both_types
@pytest.mark.parametrize("width", [100, 3584, 16384])
def test_norm(dtype, width):
    x, residual = with_outliers(5, width, dtype), with_outliers(5, width, dtype)
    weight, scale = with_outliers(1, width, dtype)[0], torch.full((1,), INPUT_SCALE, device="cuda")
    for addend in (None, residual):
        total = x.double() + (0 if addend is None else addend)
        exact = torch.nn.functional.rms_norm(total, (width,), weight.double(), 0.1) / scale
        codes, *sums = launch.rms_norm(x, addend, weight, 0.1, static_scale=scale)
        assert_rounded(codes, exact.clamp(-448, 448))
    assert torch.equal(sums[0], x + residual)


@both_types
@pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)
@pytest.mark.parametrize("shape", [(1216, (272, 48, 48)), (200, (50, 30))], ids=["even", "odd"])
def test_every_kind_of_gemm(dtype, algorithm, shape):
    linear, weight = loaded_linear(algorithm, *shape, dtype, "cuda")
    bias = torch.randn(len(weight), device="cuda", dtype=dtype)
    kernels = [ScaledMm(), Dequantize(), SplitK(16, 64, 64, 4, 4, 1), SplitK(32, 128, 64, 4, 3, 3)]
    ran = set()
    for rows in (1, 37):
        x = with_outliers(rows, shape[0], dtype)
        call = reference.Gemm(*rounded_input(x, algorithm), linear.weight, bias, dtype)
        for kernel in (kernel for kernel in kernels if kernel.fits(call, rows)):
            assert_gemm(kernel(call, linear.counters), x, algorithm, weight, kernel, bias)
            ran.add(kernel)
    assert len(ran) == (3 if shape[0] == 1216 else 1 if algorithm == fp8.BLOCKS else 2)
    assert not linear.counters.any()


@both_types
@pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)
def test_every_tile_of_the_cluster_gemm(dtype, algorithm):
    if not gpu.is_hopper():
        pytest.skip("needs a Hopper GPU")
    linear, weight = loaded_linear(algorithm, 1152, (1040, 48, 48), dtype, "cuda")
    offered, ran = candidates(sample_call(linear, None, 1), gpu.hardware()), 0
    for rows in (1, 9, 37, 129, 1500):
        x, bias = with_outliers(rows, 1152, dtype), with_outliers(1, len(weight), dtype)[0]
        call = reference.Gemm(*rounded_input(x, algorithm), linear.weight, bias, dtype)
        for kernel in (each for each in pick(offered, rows) if isinstance(each, Cluster)):
            assert_gemm(kernel(call, linear.counters), x, algorithm, weight, kernel, bias)
            ran += 1
    assert ran >= 10


@both_types
@pytest.mark.parametrize("kernel", [SplitK(16, 64, 64, 4, 4, 1), Cluster(16, 64, 256, 4, 2, 1)])
def test_each_fp8_value_is_widened_exactly(dtype, kernel):
    if kernel.name not in ours("few-rows"):
        pytest.skip("needs a Hopper GPU")
    codes = torch.arange(256, device="cuda", dtype=torch.uint8).view(fp8.FP8)
    codes = codes.float().nan_to_num(0).to(fp8.FP8).repeat(8).view(16, 128)
    weight = reference.ByteWeight(codes, torch.ones(1, 1, device="cuda"), 16, 128)
    call = reference.Gemm(torch.eye(128, device="cuda", dtype=dtype), None, weight, None, dtype)
    out = kernel(call, torch.zeros(1, device="cuda", dtype=torch.int32))
    assert torch.equal(out.T, codes.to(dtype))


@pytest.mark.parametrize(
    ("kernel", "rows"),
    [
        (Gated(), 37),
        (Gated(), 9000),
        (ScaledMm(), 37),
        (SplitK(16, 64, 64, 4, 4, 1), 37),
        (SplitK(32, 128, 64, 4, 3, 3), 37),
        (Cluster(32, 64, 256, 4, 2, 2), 37),
        (Cluster(128, 192, 128, 12, 1, 1), 9000),
    ],
    ids=str,
)
def test_gated_gemm(kernel, rows):
    k = 1152 if isinstance(kernel, Cluster) else 1216
    linear, weight = loaded_linear(fp8.STATIC, k, (400, 400), torch.float16, "cuda")
    x, scale = with_outliers(rows, k, torch.float16), torch.full((1,), 0.01, device="cuda")
    call = reference.Gemm(*rounded_input(x, fp8.STATIC), linear.weight, None, x.dtype, scale)
    if not kernel.fits(call, rows) or kernel.name not in ours("gated", "torch", "few-rows"):
        pytest.skip("this GPU cannot run the kernel")
    gate, up = (exact_input(x, fp8.STATIC) @ weight.T).chunk(2, 1)
    exact = (torch.nn.functional.silu(gate) * up / scale).clamp(-448, 448)
    out = kernel(call, linear.counters)
    assert (out.double() - exact).norm() < 1.02 * (exact.to(fp8.FP8).double() - exact).norm()


@pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)
@pytest.mark.parametrize("tunes", [False, True])
def test_warm_layer_compiles_nothing_and_replays(algorithm, tunes, monkeypatch):
    linear, weight = loaded_linear(algorithm, 1024, (512, 128, 128), torch.bfloat16, "cuda")
    monkeypatch.setenv(environment.TUNE, str(int(tunes)))
    assert [warm_up([linear])["tuned"] for _ in range(2)] == [tunes, 0]
    forbid_compiling(monkeypatch)
    plan = PLANS[Shape.of(sample_call(linear, None, 1))]

    def check(out, x):
        kernel = pick(plan, len(x))
        assert_gemm(out, x, algorithm, weight, kernel)

    for rows in (1, 2, 16, 17, 48, 100, 255, 512, 513, 3000):
        x = with_outliers(rows, 1025, torch.bfloat16)[:, 1:]  # Strided, and not aligned.
        check(linear.apply(x, None), x)
    assert linear.apply(x[:0], None).shape == (0, 768)
    assert linear.apply(x.view(30, 100, -1), None).shape == (30, 100, 768)

    x, graph = with_outliers(8, 1024, torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear.apply(x, None)
    for _ in range(3):
        x.copy_(with_outliers(8, 1024, torch.bfloat16))
        graph.replay()
        check(out, x)


def test_warm_mlp_compiles_nothing(monkeypatch):
    gate_up, _ = loaded_linear(fp8.STATIC, 512, (1024, 1024), torch.float16, "cuda")
    down, _ = loaded_linear(fp8.STATIC, 1024, (512,), torch.float16, "cuda")
    norm, weight = gate_up.fuse_norm(), torch.ones(512, device="cuda", dtype=torch.float16)
    assert gate_up.fuse_gate(down)
    warm_up([gate_up, down])
    forbid_compiling(monkeypatch)
    for rows in (0, 1, 3, 16, 48, 200, 256, 272, 5000):
        x = with_outliers(rows, 512, torch.float16)
        for residual in (None, x):
            out = down.apply(gate_up.apply(norm(x, residual, weight, 1e-6)[0], None), None)
            assert (out.shape, out.dtype) == (x.shape, x.dtype)


def test_shards_come_dense_for_many_rows():
    linear, weight = loaded_linear(fp8.STATIC, 1024, (512, 128, 128), torch.float16, "cuda")
    x, bias = with_outliers(777, 1024, torch.float16), with_outliers(1, 768, torch.float16)[0]
    shards = linear.apply_shards(x, bias)
    assert [shard.stride() for shard in shards] == [(512, 1), (128, 1), (128, 1)]
    assert_gemm(torch.cat(shards, dim=1), x, fp8.STATIC, weight, ScaledMm(), bias)
    assert linear.apply_shards(x[:32], bias) is None


def test_sizes_that_cublas_has_no_kernel_for(monkeypatch):
    """With a scale for each row, it lacks some for this layer."""
    linear, weight = loaded_linear(fp8.PER_TOKEN, 14336, (4096,), torch.bfloat16, "cuda")
    monkeypatch.setitem(PLANS, Shape.of(sample_call(linear, None, 1)), {1: ScaledMm()})
    bias = with_outliers(1, 4096, torch.bfloat16)[0]
    for rows in (1, 2, 16, 33, 64, 128, 256):
        x = with_outliers(rows, 14336, torch.bfloat16)
        exact = exact_input(x, fp8.PER_TOKEN) @ weight.T + bias
        assert (linear.apply(x, bias) - exact).norm() < 0.01 * exact.norm()
