"""Plans for the plugin's layers, and a check of the kernels that make their inputs."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.kernels.norm_act import inputs
from sglang_accel_plugins.kernels.pdl import MAX_PDL_TOKENS
from sglang_accel_plugins.kernels.w8a8 import reference
from sglang_accel_plugins.kernels.w8a8.reference import Gemm
from sglang_accel_plugins.ops.checks import is_close
from sglang_accel_plugins.ops.w8a8 import shards_of
from sglang_accel_plugins.ops.w8a8_candidates import MAX_M, Shape
from sglang_accel_plugins.ops.w8a8_tuner import W8a8Tuner, noise
from sglang_accel_plugins.quant.formats.modelopt.config import PER_TOKEN
from sglang_accel_plugins.quant.layers.w8a8 import Fp8Linear
from sglang_accel_plugins.tuning import tuner

_NOISE_SCALE = 0.02


def warm_up(linears: Sequence[Fp8Linear]) -> dict[str, Any]:
    shapes = defaultdict(list)
    for linear in linears:
        shapes[Shape.of(sample_call(linear, 1))].append(linear)
    tuners = [functools.partial(_bench, alike) for alike in shapes.values()]
    return tuner.warm_up("modelopt-fp8", ("torch", "triton"), tuners)


def sample_call(linear: Fp8Linear, rows: int) -> Gemm:
    """Random input for a layer's weight, with a scale that fits it. The layer's own may not."""
    x, weight, scale = noise(linear.weight, rows, linear.dtype), linear.weight, None
    if linear.algorithm == PER_TOKEN:
        x, scale = inputs.quantize_rows(x)
    elif linear.input_scale is not None:
        scale = torch.full_like(linear.input_scale, _NOISE_SCALE)
        x = inputs.quantize(x, scale)
    if linear.gated_scale is None:
        bias = x.new_zeros(weight.n, dtype=linear.dtype)
        return Gemm(x, scale, weight, bias, linear.dtype)
    return Gemm(x, scale, weight, None, linear.dtype, linear.gated_scale)


def _bench(alike: Sequence[Fp8Linear]) -> W8a8Tuner:
    for rows in (MAX_PDL_TOKENS, MAX_PDL_TOKENS + 1):
        _prove_inputs(max(alike, key=lambda linear: linear.follows_norm), rows)
    first = alike[0]
    call = sample_call(first, MAX_M)
    if first.gated_scale is not None:
        both = reference.unrounded_gemm(call._replace(x=call.x[:1], gated_scale=None))
        scale = both.square().max() / reference.LARGEST + reference.SMALLEST_SCALE
        call = call._replace(gated_scale=scale.view(1))
    shape_tuner = W8a8Tuner(call, [linear.weight for linear in alike])
    if first.input_scale is not None and first.gated_scale is None and first.shards[1:]:
        parts = shards_of(call, first.shards)
        if parts is not None and not shape_tuner.matches(torch.cat(parts, dim=1)):
            raise AccelError(f"torch's FP8 product is wrong for the shards of {shape_tuner.name}.")
    return shape_tuner


def _prove_inputs(linear: Fp8Linear, rows: int) -> None:
    """Compile and check the kernels that make this layer's FP8 input."""
    x, residual = (noise(linear.weight, rows, linear.dtype, seed) for seed in (0, 1))
    weight = noise(linear.weight, 1, linear.dtype, 2)[0]
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    if linear.algorithm == PER_TOKEN:
        pairs += zip(
            inputs.quantize_rows(x), reference.quantize_rows(x, torch.float32), strict=True
        )
    if linear.input_scale is not None:
        scale = torch.full_like(linear.input_scale, _NOISE_SCALE)
        pairs.append((inputs.quantize(x, scale), reference.quantize(x, scale, torch.float32)))
        for addend in (None, residual) if linear.follows_norm else ():
            given = (x, addend, weight, 1e-5, scale)
            pairs += zip(inputs.norm(*given), reference.norm(*given, torch.float32), strict=True)
    if not all(is_close(ours, exact.float(), 1e-6) for ours, exact in pairs):
        raise AccelError(
            "A kernel that quantizes inputs differs from its reference on this GPU. "
            "Serve with --no-plugin modelopt-fp8."
        )
