"""Get layers on a GPU ready: a plan for each shape, and a check of their activations' kernels."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.norm_act import launch, reference
from sglang_accel_plugins.kernels.norm_act.fp8_tokens import values
from sglang_accel_plugins.kernels.pdl import MAX_PDL_TOKENS
from sglang_accel_plugins.kernels.w8a8.reference import Gemm, unrounded_gemm
from sglang_accel_plugins.kernels.wna16.gather import gather
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, w8a8, wna16
from sglang_accel_plugins.ops.checks import is_close, random_activations
from sglang_accel_plugins.ops.w8a8_candidates import MAX_M
from sglang_accel_plugins.ops.w8a8_tuner import W8a8Tuner
from sglang_accel_plugins.ops.wna16_tuner import Wna16Tuner
from sglang_accel_plugins.quant.layers.base import QuantizedLinear
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from sglang_accel_plugins.quant.layers.wna16 import Wna16Linear
from sglang_accel_plugins.tuning.planning import make_plans

_STATIC_SCALE = 0.02
"""One that fits random activations. A layer's own may not."""
_TIES = 1e-3
"""How far ties that torchao rounds the other way may move activations. Quantizing moves 1e-2."""


def warm_up(plugin: str, linears: Sequence[QuantizedLinear], with_gemlite: bool) -> dict[str, Any]:
    """Returns keys for the report."""
    kinds = {(each.k, each.weight.k, each.scheme, each.has_norm): each for each in linears}
    for linear in kinds.values():
        for m in (MAX_16_BIT_TOKENS, MAX_PDL_TOKENS, MAX_PDL_TOKENS + 1):
            if not all(_activation_checks(linear, m)):
                raise AccelError(
                    f"A kernel that makes the activations for {linear.scheme} differs from its "
                    f"reference on this GPU. Serve with --no-plugin {plugin}."
                )
    weights = [linear.weight for linear in linears if isinstance(linear, Wna16Linear)]
    weights += [replace(weight, activations="16-bit") for weight in weights]
    tuners: list[Callable[[], Any]] = [
        functools.partial(Wna16Tuner, weight, gpu.hardware(), with_gemlite)
        for weight in {wna16.Shape.of(weight): weight for weight in weights}.values()
    ]
    shapes = defaultdict(list)
    for linear in linears:
        if isinstance(linear, W8a8Linear):
            shapes[w8a8.Shape.of(sample_call(linear, linear.gated_scale, 1))].append(linear)
    tuners += [functools.partial(_w8a8_tuner, alike) for alike in shapes.values()]
    return make_plans(plugin, ("torch", "triton", *["gemlite"] * with_gemlite), tuners)


def _random(linear: QuantizedLinear, m: int, seed: int = 0) -> torch.Tensor:
    return random_activations(m, linear.k, linear.layer.dtype, linear.layer.device, seed)


def _static_scale(linear: QuantizedLinear) -> torch.Tensor | None:
    return (
        None if linear.input_scale is None else torch.full_like(linear.input_scale, _STATIC_SCALE)
    )


def sample_call(linear: W8a8Linear, gated_scale: torch.Tensor | None, m: int) -> Gemm:
    """A call of the layer's weight with `m` random tokens."""
    weight, dtype = linear.weight, linear.layer.dtype
    quantized = w8a8.quantize_activations(
        _random(linear, m), linear.scheme.activations, _static_scale(linear), weight.codes.dtype
    )
    bias = weight.scales.new_zeros(weight.n, dtype=dtype) if gated_scale is None else None
    return Gemm(*quantized, weight, bias, dtype, gated_scale)


def _w8a8_tuner(alike: Sequence[W8a8Linear]) -> W8a8Tuner:
    first, gated_scale = alike[0], None
    if first.has_gate:  # A scale that fits the result of random activations.
        largest = unrounded_gemm(sample_call(first, None, 1)).square().max()
        gated_scale = (largest / reference.FP8_MAX + reference.MIN_SCALE).view(1)
    sample = functools.partial(sample_call, first, gated_scale)
    tuner = W8a8Tuner(sample, [linear.weight for linear in alike], gpu.hardware())
    if first.input_scale is not None and not first.has_gate and first.layer.shards[1:]:
        parts = w8a8.by_shard(sample(MAX_M), first.layer.shards)
        if parts is not None and not tuner.matches(torch.cat(parts, dim=1)):
            raise AccelError(f"torch's FP8 GEMM is wrong for the shards of {tuner.name}.")
    return tuner


def _activation_checks(linear: QuantizedLinear, m: int) -> Iterator[bool]:
    """Compile each kernel that makes the layer's activations, and say whether it is right."""
    x, residual, norm_weight = _random(linear, m), _random(linear, m, 1), _random(linear, 1, 2)[0]
    carried, scale = linear.fp8_prefill and m > MAX_16_BIT_TOKENS, _static_scale(linear)

    def is_rounded(ours: torch.Tensor, exact: torch.Tensor) -> bool:
        if scale is not None and ours.dtype == reference.FP8:
            exact = reference.quantize_static(exact, scale, torch.float32)
        return is_close(ours, exact.float(), 1e-6)

    for addend in (None, residual) if linear.has_norm else ():
        given = (x, addend, norm_weight, 1e-5)
        yield from map(
            is_rounded, launch.rms_norm(*given, carried, scale), reference.rms_norm(*given)
        )
    if isinstance(linear, Wna16Linear) and (order := linear.weight.order) is not None:
        yield torch.equal(gather(x, order), x[:, order])
        if carried:
            tokens = launch.quantize_carried(x)
            yield torch.equal(values(gather(tokens, order)), values(tokens)[:, order])
            x = x[:, order].contiguous()
    if carried:
        yield is_rounded(launch.quantize_carried(x), x)
    elif scale is not None:
        yield is_rounded(launch.quantize_static(x, scale), x)
    elif linear.scheme.activations == "per_token":
        exact = reference.quantize_per_token(x, torch.float32)
        yield from map(is_rounded, launch.quantize_per_token(x), exact)
    elif isinstance(linear, W8a8Linear) and linear.scheme.activations != "16-bit":
        made = launch.quantize_as_torchao(
            x, linear.weight.codes.dtype, linear.scheme.per_tensor, linear.smoothing
        )
        codes, scales = linear.reference_activations(x)
        assert scales is not None
        ours, theirs = made[0].float() * made[1][:, None], codes.float() * scales
        yield bool((ours - theirs).norm() <= _TIES * theirs.norm())
