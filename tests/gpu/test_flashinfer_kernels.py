"""What only a GPU can show of the flashinfer plugin. tests/unit has the layouts."""

import functools

import pytest
import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

from sglang_accel_plugins import AccelError
from tests.support.norm_act import assert_rounded, operators, plug, plugged

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@both_types
@pytest.mark.parametrize("rows", [175_000, 350_000])  # Past 2**31 elements, and past 2**32.
def test_offsets_past_32_bits(dtype, rows):
    norm, exact = plugged(RMSNorm(12288), "cuda", dtype)
    gate, exact_gate = plugged(SiluAndMul(), "cuda", dtype)
    x, residual = (torch.randn(rows, 12288, device="cuda", dtype=dtype) for _ in range(2))
    some = [*range(0, rows, 997), *range(174_715, 174_770), rows - 1]
    with operators():
        assert_rounded(gate(x)[some], exact_gate(x[some]), dtype)
        assert_rounded(norm(x)[some], exact(x[some]), dtype)
        narrow, exact_narrow = plugged(RMSNorm(128), "cuda", dtype)
        assert_rounded(narrow(x[:, :128])[some], exact_narrow(x[some, :128]), dtype)
        expected = exact(x[some], residual[some])
        for result, right in zip(norm(x, residual), expected, strict=True):
            assert_rounded(result[some], right, dtype)
    del x, residual, result
    torch.cuda.empty_cache()


@both_types
@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
def test_graph_replays_on_new_values(dtype, kind):
    norm, _ = plugged(kind(1032), "cuda", dtype)
    gate, _ = plugged(SiluAndMul(), "cuda", dtype)
    inputs = torch.randn(2, 9, 1035, device="cuda", dtype=dtype)

    @torch.no_grad()
    def block(values):
        x, residual = norm(norm(values[0, :, 3:]), values[1, :, 3:])
        return gate(x), residual

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = block(inputs)
    for _ in range(3):
        expected = block(inputs.normal_().clone())
        graph.replay()
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_nothing_compiles_after_warm_up():
    import flashinfer

    if flashinfer.norm._use_cuda_norm(torch.device("cuda")):
        caches = [flashinfer.norm.get_norm_module]
    else:
        from flashinfer.norm.kernels import fused_add_rmsnorm, rmsnorm

        caches = [
            rmsnorm._get_compiled_rmsnorm_kernel,
            rmsnorm._get_compiled_qk_rmsnorm_kernel,
            fused_add_rmsnorm._get_compiled_fused_add_rmsnorm_kernel,
        ]
    caches.append(flashinfer.activation.get_act_and_mul_module)
    for cache in caches:
        cache.cache_clear()
    norm, _ = plugged(RMSNorm(1280), "cuda", torch.float16)
    gate, _ = plugged(SiluAndMul(), "cuda", torch.float16)
    compiled = [cache.cache_info().misses for cache in caches]
    assert compiled[0]
    assert compiled[-1]
    new = functools.partial(torch.ones, device="cuda", dtype=torch.float16)
    with operators():
        for rows in (1, 3, 1000, 2**31 // 1280 + 1):
            for x in (new(rows, 1280), new(rows, 1288)[:, 8:], new(rows, 2, 1280)[:, :1]):
                gate(norm(norm(x), x)[0])
    assert [cache.cache_info().misses for cache in caches] == compiled
    del x
    torch.cuda.empty_cache()


def test_warm_up_refuses_a_wrong_or_broken_kernel(monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "rmsnorm", flashinfer.gemma_rmsnorm)
    with pytest.raises(AccelError, match="RMSNorm of width 64 gives wrong values"):
        plug(torch.nn.Sequential(RMSNorm(64)).half(), "cuda", torch.float16)
    with pytest.raises(AccelError, match="silu activation does not run"):
        plug(torch.nn.Sequential(SiluAndMul()), "cuda", torch.float32)
