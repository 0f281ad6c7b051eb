"""Run every kernel that may be chosen for a packed weight. That needs a GPU."""

import collections

import pytest
import torch
import triton

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.cluster import nvrtc
from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.wna16.reference import reference_gemm
from sglang_accel_plugins.ops.wna16_candidates import candidates
from sglang_accel_plugins.ops.wna16_tuner import Wna16Tuner
from sglang_accel_plugins.tuning.parallel import in_parallel
from sglang_accel_plugins.tuning.plans import pick, spell
from tests.support.layers import relative_error

H200 = gpu.Hardware(is_hopper=True, sms=132, shared_bytes=227 << 10)
L40S = gpu.Hardware(is_hopper=False, sms=142, shared_bytes=99 << 10)


def forbid_compiling(monkeypatch):
    def fail(*program, **details):
        pytest.fail(f"compiled after warm-up: {details.get('repr') or program}")

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", fail)
    monkeypatch.setattr(nvrtc, "Function", fail)


def ours(*always):
    """The names of our kernels that this GPU has, given those that every GPU has."""
    return {*always, *(["cluster"] if gpu.is_hopper() else [])}


def offered(weight):
    """On this GPU, and on one of another generation."""
    own = gpu.hardware()
    both = [
        candidates(weight, each, with_gemlite=True) for each in (own, own._replace(is_hopper=False))
    ]
    return {m: [*dict.fromkeys([*kernels, *both[1][m]])] for m, kernels in both[0].items()}


def check_every_kernel(weight, row_counts, kernels=None):
    """Returns the kinds of kernel that ran."""
    dtype, counters, ran = weight.affine.dtype, new_tile_counters("cuda"), set()
    in_fp8, by_range, tuner = weight.in_fp8, offered(weight), Wna16Tuner(weight, gpu.hardware())
    chosen = {rows: kernels or pick(by_range, rows) for rows in row_counts}
    jobs = (tuner.compilations(kernel) for own in chosen.values() for kernel in own)
    in_parallel(collections.ChainMap(*jobs).values())
    for rows in row_counts:
        x = given = torch.randn(rows, weight.k, dtype=dtype, device="cuda")
        x[:, 5] *= 50
        bias = torch.randn(weight.n, dtype=dtype, device="cuda") if rows % 2 else None
        if in_fp8:
            given = launch.quantize_carried(x)
            x = fp8_tokens.values(given)
        expected = reference_gemm(x, weight, bias)
        # A gated result multiplies two sums. In FP8, they have fast accumulation.
        limit = (1 + weight.gated) * (torch.finfo(dtype).eps + 0.002 * in_fp8)
        if in_fp8 and weight.gated:
            limit += relative_error(fp8_tokens.rounded(expected), expected)
        for kernel in chosen[rows]:
            torch.full_like(expected, torch.nan, dtype=dtype)  # The next result gets this memory.
            out = kernel(given, weight, bias, counters)
            out = fp8_tokens.values(out) if in_fp8 and weight.gated else out
            assert relative_error(out, expected) < limit, (spell(kernel), rows)
            ran.add(kernel.name)
    assert not counters.any()
    return ran
