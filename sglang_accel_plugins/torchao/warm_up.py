"""Plans for the plugin's layers, and a check of the kernels that quantize their inputs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.kernels.pdl import MAX_PDL_TOKENS
from sglang_accel_plugins.kernels.w8a8.reference import Gemm
from sglang_accel_plugins.ops.w8a8_candidates import MAX_M
from sglang_accel_plugins.ops.w8a8_tuner import W8a8Tuner, noise
from sglang_accel_plugins.quant.layers import warm_up as packed_warm_up
from sglang_accel_plugins.quant.layers.base import DynamicLinear, TorchaoLinear, WeightOnlyLinear
from sglang_accel_plugins.quant.matrix import Quantized, quantize
from sglang_accel_plugins.torchao.operators import round_input
from sglang_accel_plugins.tuning import tuner

_TIES = 1e-3
"""How far, as a share of the input, other roundings of ties may move it. Quantizing moves 1e-2."""


def warm_up(linears: Sequence[TorchaoLinear]) -> dict[str, Any]:
    packed = [linear for linear in linears if isinstance(linear, WeightOnlyLinear)]
    tuners: list[Callable[[], tuner.Tuner[Any]]] = [*packed_warm_up.tuners(packed)]
    dynamic = defaultdict(list)
    for linear in linears:
        if isinstance(linear, DynamicLinear):
            dynamic[linear.weight.codes.shape, linear.scheme.values].append(linear)
    tuners += [functools.partial(_dynamic_bench, alike) for alike in dynamic.values()]
    return tuner.warm_up("torchao", ("torch", "triton"), tuners)


def _dynamic_bench(alike: Sequence[DynamicLinear]) -> W8a8Tuner:
    for linear in {linear.scheme: linear for linear in alike}.values():
        for rows in (MAX_PDL_TOKENS, MAX_PDL_TOKENS + 1):
            _prove_input(linear, rows)
    weight, dtype = alike[0].weight, alike[0].dtype
    rounded = round_input(noise(weight, MAX_M, dtype), weight.codes.dtype, per_tensor=False)
    call = Gemm(*rounded, weight, weight.scales.new_zeros(weight.n, dtype=dtype), dtype)
    return W8a8Tuner(call, [linear.weight for linear in alike])


def _prove_input(linear: DynamicLinear, rows: int) -> None:
    x = noise(linear.weight, rows, linear.dtype)
    codes, scale = round_input(x, linear.weight.codes.dtype, linear.scheme.per_tensor)
    ours, theirs = Quantized(codes, scale[:, None]).decode(), quantize(x, linear.scheme).decode()
    if not (ours - theirs).norm() <= _TIES * theirs.norm():
        raise AccelError(
            f"The kernel that quantizes inputs for {linear.scheme} differs from torchao on this "
            f"GPU. Use {linear.scheme.values}wo."
        )
