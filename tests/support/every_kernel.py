"""Run every kernel that tuning may choose for a packed weight. This needs a GPU."""

import torch

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.wna16.reference import reference_gemm
from sglang_accel_plugins.ops.wna16_candidates import candidates
from sglang_accel_plugins.tuning.plans import pick, spell
from tests.support.layers import relative_error


def ours(*always):
    """The names of our kernels that this GPU has, given those that every GPU has."""
    return {*always, *(["hopper"] if gpu.is_hopper() else [])}


def offered(weight):
    return candidates(weight, gpu.is_hopper(), with_gemlite=True)


def check_every_kernel(weight, row_counts, kernels=None):
    """Returns the kinds of kernel that ran."""
    dtype, counters, ran = weight.affine.dtype, new_tile_counters("cuda"), set()
    in_fp8 = weight.in_fp8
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
        for kernel in kernels or pick(offered(weight), rows):
            torch.full_like(expected, torch.nan, dtype=dtype)  # The next result gets this memory.
            out = kernel(given, weight, bias, counters)
            out = fp8_tokens.values(out) if in_fp8 and weight.gated else out
            assert relative_error(out, expected) < limit, (spell(kernel), rows)
            ran.add(kernel.name)
    assert not counters.any()
    return ran
