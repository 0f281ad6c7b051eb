"""The kernels of `--torchao-prefill fp8`, and layers with the norm and the activation in them."""

import pytest
import torch
import triton
from torch.nn import functional

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.tuning.plans import spell
from sglang_accel_plugins.utils import environment
from tests.support.every_kernel import check_every_kernel, offered, ours
from tests.support.layers import (
    mlp,
    packed_linear,
    relative_error,
    torchao_linear,
    warm_up,
    with_outliers,
)

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("scheme", "hidden", "inner", "dtype"),
    [
        ("gemlite-4-64", 4160, 1088, torch.bfloat16),
        ("int4wo-32", 352, 96, torch.float16),
        ("int4wo-256", 1280, 544, torch.bfloat16),
        ("gemlite-4-None", 32, 32, torch.float16),
    ],
    ids=str,
)
def test_every_kernel_on_odd_shapes(scheme, hidden, inner, dtype, gated):
    gate_up, down = mlp(scheme, hidden, inner, dtype, "cuda", True)
    assert not gated or gate_up.fuse_gate(down)
    ran = check_every_kernel(gate_up.weight, (129, 256, 333, 777, 2050))
    assert ran - {"hopper", "hopper-waves"} == ours("unpack")


@pytest.mark.parametrize("scheme", ["gemlite-8-4-64", "gemlite-16-4-32"])
def test_other_formats_are_dequantized(scheme):
    linear, _ = packed_linear(scheme, 208, 640, torch.bfloat16, "cuda", True)
    assert check_every_kernel(linear.weight, (129, 2050)) == {"unpack"}


@pytest.mark.parametrize(
    ("make", "scheme", "dtype"),
    [(packed_linear, "gemlite-4-64", torch.bfloat16), (torchao_linear, "int4wo-32", torch.float16)],
    ids=["plain", "centered"],
)
def test_every_kernel_rounds_each_weight_as_the_reference_does(make, scheme, dtype):
    linear, weight = make(scheme, 256, 512, dtype, "cuda", True)
    weight[7], weight[9, 100] = 0, 3
    linear.load(0, weight)
    identity = launch.quantize_carried(torch.eye(512, dtype=dtype, device="cuda") * 448)
    expected = (dequantize(linear.weight).float() * 448).to(dtype)
    for kernel in offered(linear.weight)[512]:
        out = kernel(identity, linear.weight, None, new_tile_counters("cuda"))
        torch.testing.assert_close(out, expected, rtol=0, atol=1e-4, msg=spell(kernel))


@both_types
@pytest.mark.parametrize(("rows", "width"), [(1, 32), (200, 3584), (700, 18944)])
def test_kernels_between_gemms(rows, width, dtype):
    x, residual, both = (with_outliers(rows, n * width, dtype) for n in (1, 1, 2))
    x[1:2] = residual[1:2] = both[1:2] = 0
    weight, total = with_outliers(1, width, dtype)[0], x.double() + residual.double()

    def normed(values):
        return functional.rms_norm(values.double(), (width,), weight.double(), 1e-5)

    def check(out, exact):
        best = exact.to(dtype)
        if out.dtype == fp8_tokens.CARRIER:
            out, best = fp8_tokens.values(out), fp8_tokens.rounded(exact)
        assert relative_error(out, exact) < 1.01 * relative_error(best, exact)

    check(launch.quantize_carried(x), x.double())
    for in_fp8 in (False, True):
        check(*launch.rms_norm(x, None, weight, 1e-5, in_fp8), normed(x))
        out, summed = launch.rms_norm(x, residual, weight, 1e-5, in_fp8)
        check(out, normed(total))
        assert torch.equal(summed, total.to(dtype))
        gate, up = both.double().unflatten(1, (-1, 2)).unbind(-1)
        check(launch.silu_mul(both, in_fp8), functional.silu(gate) * up)


@pytest.mark.parametrize("in_fp8", [False, True])
def test_warm_block_under_graphs_and_torch_compile(in_fp8, tmp_path, monkeypatch):
    """Beside the same layers on the CPU, which are the plain PyTorch references."""
    monkeypatch.setenv(environment.CACHE_DIR, str(tmp_path))
    dtype, hidden, inner = torch.bfloat16, 512, 1088
    weight = 1 + torch.rand(hidden).to(dtype)
    on_gpu, on_cpu = (mlp("int4wo-64", hidden, inner, dtype, d, in_fp8) for d in ("cuda", "cpu"))
    for own, other in zip(on_gpu, on_cpu, strict=True):
        for name in ("words", "affine", *["fp8_scales"] * in_fp8):
            getattr(other.weight, name).copy_(getattr(own.weight, name))

    def block(gate_up, down, weight):
        norm = gate_up.fuse_norm()
        assert gate_up.fuse_gate(down)

        def run(x, residual):
            x, residual = norm(x, residual, weight, 1e-5)
            return down.apply(gate_up.apply(x, None), None), residual

        return run

    blocks = {"cuda": block(*on_gpu, weight.cuda()), "cpu": block(*on_cpu, weight)}
    assert warm_up(on_gpu)["shapes"] == 2 + 2 * in_fp8

    def check(results, x, residual):
        # In fp32, so that the reference rounds only where FP8 does.
        out, total = blocks["cpu"](x.cpu().float(), residual.cpu().float())
        assert torch.equal(results[1].cpu(), total.to(dtype))
        # FP8 moves the result by 0.06. 16-bit rounding sends some of `down`'s FP8 inputs to a
        # neighbouring value, which on the CPU moves it by 0.014.
        limit = 0.03 if in_fp8 and len(x) > 128 else torch.finfo(dtype).eps
        assert relative_error(results[0].cpu(), out) < limit, len(x)

    compiled = []
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: compiled.append(1))
        for rows in (1, 2, 17, 100, 128, 129, 255, 257, 513, 1500, 2049, 3001):
            given = with_outliers(rows, hidden + 1)[:, 1:], with_outliers(rows, hidden)
            check(blocks["cuda"](*given), *given)
            blocks["cuda"](given[0], None)
        assert blocks["cuda"](given[0][:0], None)[0].shape == (0, hidden)
    assert not compiled

    traced = torch.compile(blocks["cuda"], fullgraph=True, dynamic=True)
    for rows in (7, 200, 600, 2500):
        given, graph = [with_outliers(rows, hidden) for _ in range(2)], torch.cuda.CUDAGraph()
        with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
            traced(*given)
            with torch.cuda.graph(graph):
                results = traced(*given)
        for _ in range(3):
            given[0].copy_(with_outliers(rows, hidden))
            graph.replay()
            check(results, *given)

        # Each kernel starts while those before it run, and that must not show.
        first = results[0].clone()
        for _ in range(200):
            graph.replay()
            assert torch.equal(results[0], first)
