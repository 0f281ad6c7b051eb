"""Get layers with packed weights ready: a tuner for each plan, and a check of their inputs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.pdl import MAX_PDL_TOKENS
from sglang_accel_plugins.kernels.w8a8.reference import rms_norm
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops.checks import is_close, random_input
from sglang_accel_plugins.ops.wna16 import Shape, Wna16Kernel
from sglang_accel_plugins.ops.wna16_candidates import candidates, fitting
from sglang_accel_plugins.ops.wna16_tuner import PrefillTuner, Wna16Tuner
from sglang_accel_plugins.quant.layers.wna16 import PackedLinear
from sglang_accel_plugins.quant.prefill import MAX_16_BIT_TOKENS
from sglang_accel_plugins.tuning.shipped import shipped_plan

MoreKernels = Callable[[int], list[Wna16Kernel]]
"""A plugin's own candidates for so many rows."""


def tuners(
    linears: Sequence[PackedLinear], more: MoreKernels = lambda rows: []
) -> list[Callable[[], Wna16Tuner]]:
    for linear in {(Shape.of(k.weight), k.follows_norm): k for k in linears}.values():
        for rows in (MAX_16_BIT_TOKENS, MAX_PDL_TOKENS, MAX_PDL_TOKENS + 1):
            _prove_inputs(linear, rows)
    weights = [linear.weight for linear in linears]
    weights += [replace(weight, fp8_scales=None) for weight in weights]
    shapes = {Shape.of(weight): weight for weight in weights}
    return [functools.partial(new_tuner, weight, more) for weight in shapes.values()]


def new_tuner(weight: PackedWeight, more: MoreKernels = lambda rows: []) -> Wna16Tuner:
    ours = candidates(weight, on_hopper=torch.cuda.get_device_capability()[0] == 9)
    offered = {rows: [*ours[rows], *fitting(more(rows), weight, rows)] for rows in ours}
    shape_tuner = (Wna16Tuner if weight.fp8_scales is None else PrefillTuner)(weight, offered)
    shape_tuner.shipped = shipped_plan(torch.cuda.get_device_name(), Shape.of(weight), offered)
    return shape_tuner


def _prove_inputs(linear: PackedLinear, rows: int) -> None:
    """Compile and check the kernels that make this layer's input."""
    weight = linear.weight
    noise = functools.partial(
        random_input, rows, weight.k, weight.affine.dtype, weight.words.device
    )
    x, residual, norm_weight = noise(0), noise(1), noise(2)[0]
    in_fp8 = weight.fp8_scales is not None and rows > MAX_16_BIT_TOKENS
    pairs = [(launch.quantize(x), x)] if in_fp8 else []
    for addend in (None, residual) if linear.follows_norm else ():
        given = (x, addend, norm_weight, 1e-5)
        pairs += zip(launch.norm(*given, in_fp8), rms_norm(*given), strict=True)
    if not all(is_close(ours, exact.float(), 1e-6) for ours, exact in pairs):
        raise AccelError(
            f"A kernel that makes the input of {Shape.of(weight)} differs from its reference "
            "on this GPU."
        )
