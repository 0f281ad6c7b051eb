"""How kernels for packed weights are checked and timed."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.w8a8.gemm import FALLBACK
from sglang_accel_plugins.kernels.w8a8.reference import unrounded_gemm
from sglang_accel_plugins.kernels.wna16.dequantize import Dequantize
from sglang_accel_plugins.kernels.wna16.hopper import sm_count
from sglang_accel_plugins.kernels.wna16.mma import Tiled, new_tile_counters
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, reference_gemm
from sglang_accel_plugins.ops.checks import accumulation_error, is_close, random_input
from sglang_accel_plugins.ops.wna16 import PLANS, Shape, Wna16Kernel
from sglang_accel_plugins.quant.prefill import MAX_16_BIT_TOKENS
from sglang_accel_plugins.tuning.plans import Candidates, Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import Tuner


def file_name(weight: PackedWeight) -> str:
    return f"{Shape.of(weight)}-{str(weight.affine.dtype).removeprefix('torch.')}"


class Wna16Tuner(Tuner[Wna16Kernel]):
    def __init__(self, weight: PackedWeight, candidates: Candidates[Wna16Kernel]) -> None:
        super().__init__(str(Shape.of(weight)), file_name(weight), candidates)
        self._weight, self._counters = weight, new_tile_counters(weight.words.device)
        self._x = random_input(max(candidates), weight.k, weight.affine.dtype, weight.words.device)

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        return reference_gemm(self._x, self._weight)

    @functools.cached_property
    def _copies(self) -> list[PackedWeight]:
        weight = self._weight
        count = copies_to_outgrow_cache(weight.words.nbytes + weight.affine.nbytes)
        return [weight, *(weight.clone() for _ in range(count - 1))]

    def _input(self, m: int) -> torch.Tensor:
        return self._x[:m]

    def _is_expected(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        limits = torch.finfo(self._x.dtype)
        return bool((out - expected).norm() <= 2 * limits.eps * expected.norm() + limits.tiny)

    def is_right(self, kernel: Wna16Kernel, m: int) -> bool:
        out = kernel(self._input(m), self._weight, None, self._counters)
        return self._is_expected(out, self._expected[:m].float())

    def calls(self, kernel: Wna16Kernel, m: int) -> Sequence[Callable[[], object]]:
        x = self._input(m)

        def call(turn: int) -> None:
            # In a model, some products follow a small kernel. Others start in the tail of another
            # product, and spread over the sms less evenly. A plan has to suit both.
            if turn % 2 == 0:
                self._counters.zero_()
            kernel(x, self._copies[turn], None, self._counters)

        return [functools.partial(call, turn) for turn in range(len(self._copies))]

    def adopt(self, plan: Plan[Wna16Kernel]) -> None:
        PLANS[Shape.of(self._weight)] = plan

    def worth_trying(self, kernel: Wna16Kernel, m: int) -> bool:
        if isinstance(kernel, Tiled) and kernel.split_k > 1:
            down, across = kernel.tiles(self._weight, m)
            # Splitting serves to fill the GPU. Beyond that it only adds traffic.
            warps = down * across * kernel.split_k * kernel.warps
            return warps <= 32 * sm_count(self._x.device)
        return True


class PrefillTuner(Wna16Tuner):
    """For a weight with `fp8_scales`."""

    rows_elsewhere = MAX_16_BIT_TOKENS

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        return reference_gemm(fp8_tokens.values(self._input(len(self._x))), self._weight)

    def _input(self, m: int) -> torch.Tensor:
        return launch.quantize(self._x[:m])

    def _is_expected(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        return is_close(out, expected, accumulation_error(self._weight.k))

    def validate(self, plan: Plan[Wna16Kernel]) -> bool:
        """Also what stands in for cuBLAS, which must not have to compile during a request."""
        unpack = plan[max(plan)]
        assert isinstance(unpack, Dequantize)
        call = unpack.fp8_gemm(self._input(1), self._weight, None)
        stands_in = self._is_expected(FALLBACK(call, self._counters), unrounded_gemm(call))
        return stands_in and super().validate(plan)
