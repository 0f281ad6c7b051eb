"""How kernels for packed weights are checked and timed."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.w8a8.gemm import FALLBACK
from sglang_accel_plugins.kernels.w8a8.reference import unrounded_gemm
from sglang_accel_plugins.kernels.wna16.dequantize import Dequantize
from sglang_accel_plugins.kernels.wna16.gemlite import GemliteGemm, GemliteGemv
from sglang_accel_plugins.kernels.wna16.hopper import Hopper, HopperWaves, sm_count
from sglang_accel_plugins.kernels.wna16.mma import Mma, Tiled
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, reference_gemm
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.ops.checks import accumulation_error, is_close, random_activations
from sglang_accel_plugins.ops.wna16 import PLANS, Shape, Wna16Kernel
from sglang_accel_plugins.ops.wna16_candidates import candidates
from sglang_accel_plugins.tuning.plans import Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import Tuner


class Wna16Tuner(Tuner[Wna16Kernel]):
    kinds = (Mma, Hopper, HopperWaves, Dequantize, GemliteGemv, GemliteGemm)

    def __init__(self, weight: PackedWeight, on_hopper: bool, with_gemlite: bool = False) -> None:
        shape, dtype = Shape.of(weight), str(weight.affine.dtype).removeprefix("torch.")
        # All integer codes take about the same work, and so do groups of 64 and 128.
        in_tables = shape._replace(
            kind="fp8" if shape.kind == "fp8" else "plain",
            group=64 if shape.group == 128 else shape.group,
        )
        offered = candidates(weight, on_hopper, with_gemlite)
        super().__init__(str(shape), f"{shape}-{dtype}", str(in_tables), offered)
        self.min_m = MAX_16_BIT_TOKENS + 1 if weight.in_fp8 else 1
        self._weight, self._counters = weight, new_tile_counters(weight.words.device)
        self._x = self._expected = weight.affine.new_empty(0)

    def _operands(self, m: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Activations, and the right result. One run of the reference serves all smaller M."""
        weight = self._weight
        if len(self._x) < m:
            tokens = max(m, *self.candidates)
            x = self._x = random_activations(tokens, weight.k, self._x.dtype, self._x.device)
            exact = fp8_tokens.values(launch.quantize_carried(x)) if weight.in_fp8 else x
            self._expected = reference_gemm(exact, weight)
        x = self._x[:m]
        return launch.quantize_carried(x) if weight.in_fp8 else x, self._expected[:m]

    @functools.cached_property
    def _copies(self) -> list[PackedWeight]:
        weight = self._weight
        count = copies_to_outgrow_cache(weight.words.nbytes + weight.affine.nbytes)
        return [weight, *(weight.clone() for _ in range(count - 1))]

    def _matches(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        if self._weight.in_fp8:
            return is_close(out, expected, accumulation_error(self._weight.k))
        limits = torch.finfo(self._x.dtype)
        return bool((out - expected).norm() <= 2 * limits.eps * expected.norm() + limits.tiny)

    def fits(self, kernel: Wna16Kernel, m: int) -> bool:
        return kernel.fits(self._weight, m)

    def is_right(self, kernel: Wna16Kernel, m: int) -> bool:
        x, expected = self._operands(m)
        return self._matches(kernel(x, self._weight, None, self._counters), expected.float())

    def validate(self, plan: Plan[Wna16Kernel]) -> bool:
        """In FP8 also the fallback for cuBLAS, which must not have to compile during a request."""
        if not super().validate(plan):
            return False
        if not (self._weight.in_fp8 and isinstance(last := plan[max(plan)], Dequantize)):
            return True
        call = last.fp8_gemm(self._operands(1)[0], self._weight, None)
        return self._matches(FALLBACK(call, self._counters), unrounded_gemm(call))

    def worth_timing(self, kernel: Wna16Kernel, m: int) -> bool:
        if isinstance(kernel, Tiled) and kernel.split_k > 1:
            down, across = kernel.tiles(self._weight, m)
            # Split-K serves to fill the GPU. Beyond that it only adds traffic.
            warps = down * across * kernel.split_k * kernel.warps
            return warps <= 32 * sm_count(self._x.device)
        return True

    def calls(self, kernel: Wna16Kernel, m: int) -> Sequence[Callable[[], object]]:
        x = self._operands(m)[0]

        def call(turn: int) -> None:
            # In a model, some GEMMs follow a small kernel. Others follow a GEMM, and then spread
            # over the SMs less evenly. A plan has to suit both.
            if turn % 2 == 0:
                self._counters.zero_()
            kernel(x, self._copies[turn], None, self._counters)

        return [functools.partial(call, turn) for turn in range(len(self._copies))]

    def adopt(self, plan: Plan[Wna16Kernel]) -> None:
        PLANS[Shape.of(self._weight)] = plan
