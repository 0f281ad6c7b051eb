"""How kernels for packed weights are checked and timed."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.w8a8.gemm import STAND_IN
from sglang_accel_plugins.kernels.w8a8.reference import unrounded_product
from sglang_accel_plugins.kernels.wna16.dequantize import Unpack
from sglang_accel_plugins.kernels.wna16.hopper import processor_count
from sglang_accel_plugins.kernels.wna16.mma import Tiled, new_arrivals
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, reference_product
from sglang_accel_plugins.ops.checks import adding_error, is_close, random_input
from sglang_accel_plugins.ops.wna16 import PLANS, PackedKernel, Shape
from sglang_accel_plugins.quant.prefill import MOST_16_BIT_ROWS
from sglang_accel_plugins.tuning.plans import Choices, Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import Bench


def file_name(weight: PackedWeight) -> str:
    return f"{Shape.of(weight)}-{str(weight.affine.dtype).removeprefix('torch.')}"


class PackedBench(Bench[PackedKernel]):
    def __init__(self, weight: PackedWeight, choices: Choices[PackedKernel]) -> None:
        super().__init__(str(Shape.of(weight)), file_name(weight), choices)
        self._weight, self._arrivals = weight, new_arrivals(weight.words.device)
        self._x = random_input(max(choices), weight.depth, weight.affine.dtype, weight.words.device)

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        return reference_product(self._x, self._weight)

    @functools.cached_property
    def _copies(self) -> list[PackedWeight]:
        weight = self._weight
        count = copies_to_outgrow_cache(weight.words.nbytes + weight.affine.nbytes)
        return [weight, *(weight.clone() for _ in range(count - 1))]

    def _input(self, rows: int) -> torch.Tensor:
        return self._x[:rows]

    def _is_expected(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        limits = torch.finfo(self._x.dtype)
        return bool((out - expected).norm() <= 2 * limits.eps * expected.norm() + limits.tiny)

    def is_right(self, kernel: PackedKernel, rows: int) -> bool:
        out = kernel(self._input(rows), self._weight, None, self._arrivals)
        return self._is_expected(out, self._expected[:rows].float())

    def calls(self, kernel: PackedKernel, rows: int) -> Sequence[Callable[[], object]]:
        x = self._input(rows)

        def call(turn: int) -> None:
            # In a model, some products follow a small kernel. Others start in the tail of another
            # product, and spread over the processors less evenly. A plan has to suit both.
            if turn % 2 == 0:
                self._arrivals.zero_()
            kernel(x, self._copies[turn], None, self._arrivals)

        return [functools.partial(call, turn) for turn in range(len(self._copies))]

    def adopt(self, plan: Plan[PackedKernel]) -> None:
        PLANS[Shape.of(self._weight)] = plan

    def worth_trying(self, kernel: PackedKernel, rows: int) -> bool:
        if isinstance(kernel, Tiled) and kernel.splits > 1:
            down, across = kernel.tiles(self._weight, rows)
            # Splitting serves to fill the GPU. Beyond that it only adds traffic.
            warps = down * across * kernel.splits * kernel.warps
            return warps <= 32 * processor_count(self._x.device)
        return True


class PrefillBench(PackedBench):
    """For a weight with `fp8_scales`."""

    rows_elsewhere = MOST_16_BIT_ROWS

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        return reference_product(fp8_tokens.values(self._input(len(self._x))), self._weight)

    def _input(self, rows: int) -> torch.Tensor:
        return launch.quantize(self._x[:rows])

    def _is_expected(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        return is_close(out, expected, adding_error(self._weight.depth))

    def proves(self, plan: Plan[PackedKernel]) -> bool:
        """Also what stands in for cuBLAS, which must not have to compile during a request."""
        unpack = plan[max(plan)]
        assert isinstance(unpack, Unpack)
        call = unpack.fp8_product(self._input(1), self._weight, None)
        stands_in = self._is_expected(STAND_IN(call, self._arrivals), unrounded_product(call))
        return stands_in and super().proves(plan)
