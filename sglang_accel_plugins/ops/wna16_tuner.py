"""How kernels for packed weights are checked and timed."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from sglang_accel_plugins.kernels.gpu import Hardware
from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.w8a8.gemm import FALLBACK
from sglang_accel_plugins.kernels.w8a8.reference import unrounded_gemm
from sglang_accel_plugins.kernels.wna16.cluster import Cluster
from sglang_accel_plugins.kernels.wna16.dequantize import Dequantize
from sglang_accel_plugins.kernels.wna16.gemlite import GemliteGemm, GemliteGemv
from sglang_accel_plugins.kernels.wna16.hopper import Hopper, HopperWaves
from sglang_accel_plugins.kernels.wna16.mma import Mma, Tiled
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, reference_gemm
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.ops.checks import accumulation_error, is_close, random_activations
from sglang_accel_plugins.ops.wna16 import PLANS, Shape, Wna16Kernel
from sglang_accel_plugins.ops.wna16_candidates import candidates
from sglang_accel_plugins.tuning.plans import Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import Tuner

_PERIOD = 509
"""A prime, so that a tile which reads another's tokens gets other values."""


class Wna16Tuner(Tuner[Wna16Kernel]):
    kinds = (Cluster, Mma, Hopper, HopperWaves, Dequantize, GemliteGemv, GemliteGemm)

    def __init__(self, weight: PackedWeight, gpu: Hardware, with_gemlite: bool = False) -> None:
        shape, dtype = Shape.of(weight), str(weight.affine.dtype).removeprefix("torch.")
        super().__init__(str(shape), f"{shape}-{dtype}", candidates(weight, gpu, with_gemlite))
        self.min_m = MAX_16_BIT_TOKENS + 1 if weight.in_fp8 else 1
        self._weight, self._counters = weight, new_tile_counters(weight.words.device)

    @functools.cached_property
    def _tokens(self) -> torch.Tensor:
        weight = self._weight
        return random_activations(_PERIOD, weight.k, weight.affine.dtype, weight.affine.device)

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        x = self._x(_PERIOD)
        return reference_gemm(
            fp8_tokens.values(x) if self._weight.in_fp8 else x, self._weight
        ).float()

    def _x(self, m: int) -> torch.Tensor:
        """The tokens repeat, so that one small run of the reference serves any M."""
        x = self._tokens.repeat(-(-m // _PERIOD), 1)[:m]
        return launch.quantize_carried(x) if self._weight.in_fp8 else x

    @functools.cached_property
    def _copies(self) -> list[PackedWeight]:
        weight = self._weight
        count = copies_to_outgrow_cache(weight.words.nbytes + weight.affine.nbytes)
        return [weight, *(weight.clone() for _ in range(count - 1))]

    def _matches(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        if self._weight.in_fp8:
            return is_close(out, expected, accumulation_error(self._weight.k))
        limits = torch.finfo(out.dtype)
        return bool((out - expected).norm() <= 2 * limits.eps * expected.norm() + limits.tiny)

    def fits(self, kernel: Wna16Kernel, m: int) -> bool:
        return kernel.fits(self._weight, m)

    def compilations(self, kernel: Wna16Kernel) -> Mapping[Hashable, Callable[[], object]]:
        if isinstance(kernel, Cluster):
            return kernel.compilations(kernel.operands(self._weight))
        if not isinstance(kernel, Tiled):
            return {}
        given = (self._x(kernel.block_m), self._weight, None, self._counters)
        return {replace(kernel, split_k=1): functools.partial(kernel, *given)}

    def is_right(self, kernel: Wna16Kernel, m: int) -> bool:
        x, expected = self._x(m), self._expected
        for each in kernel.family if isinstance(kernel, Cluster) else [kernel]:
            out = each(x, self._weight, None, self._counters)
            for first in range(0, m, _PERIOD):
                part = fp8_tokens.rows(out, slice(first, first + _PERIOD))
                if not self._matches(part, expected[: len(part)]):
                    return False
            del out, part  # A head's result is large.
        return True

    def validate(self, plan: Plan[Wna16Kernel]) -> bool:
        """In FP8 also the fallback for cuBLAS, which must not have to compile during a request."""
        if not super().validate(plan):
            return False
        if not (self._weight.in_fp8 and isinstance(last := plan[max(plan)], Dequantize)):
            return True
        call = last.fp8_gemm(self._x(1), self._weight, None)
        return self._matches(FALLBACK(call, self._counters), unrounded_gemm(call))

    def calls(self, kernel: Wna16Kernel, m: int) -> Sequence[Callable[[], object]]:
        x = self._x(m)

        def call(turn: int) -> None:
            # In a model, some GEMMs follow a small kernel. Others follow a GEMM, and then spread
            # over the SMs less evenly. A plan has to suit both.
            if turn % 2 == 0:
                self._counters.zero_()
            kernel(x, self._copies[turn], None, self._counters)

        return [functools.partial(call, turn) for turn in range(len(self._copies))]

    def adopt(self, plan: Plan[Wna16Kernel]) -> None:
        PLANS[Shape.of(self._weight)] = plan
