"""How kernels for FP8 and int8 weights are checked and timed."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins.kernels.w8a8 import reference
from sglang_accel_plugins.kernels.w8a8.gemm import STAND_IN, Library, lacks_kernel, new_arrivals
from sglang_accel_plugins.kernels.w8a8.reference import Fp8Weight, Product
from sglang_accel_plugins.ops.checks import adding_error, is_close, random_input
from sglang_accel_plugins.ops.w8a8_candidates import PLANS, EightBitKernel, Shape, choices
from sglang_accel_plugins.tuning.plans import Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import Bench, NotAtThisSize


def noise(weight: Fp8Weight, rows: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Random input for a weight."""
    return random_input(rows, weight.depth, dtype, weight.codes.device, seed)


class EightBitBench(Bench[EightBitKernel]):
    """`call` has the most rows of a plan. Timing takes turns with the weights that are `alike`."""

    def __init__(self, call: Product, alike: Sequence[Fp8Weight]) -> None:
        self.call, self._shape = call, Shape.of(call)
        fitting = {
            rows: [kernel for kernel in kernels if kernel.fits(self._rows(0, rows))]
            for rows, kernels in choices(self._shape.form).items()
        }
        super().__init__(str(self._shape), str(self._shape), fitting)
        self._arrivals = new_arrivals(call.x.device)
        self._expected: dict[int, torch.Tensor] = {}
        count = copies_to_outgrow_cache(call.weight.codes.nbytes)
        self._weights = [alike[i % len(alike)] for i in range(max(count, 8))]

    def _rows(self, start: int, stop: int) -> Product:
        x, scale = self.call.x, self.call.x_scale
        if scale is not None and scale.numel() > 1:
            scale = scale[start:stop]
        return self.call._replace(x=x[start:stop], x_scale=scale)

    def matches(self, out: torch.Tensor) -> bool:
        """Whether it is the result for so many rows. They do not meet, so four stand for all."""
        rows = len(out)
        if rows not in self._expected:
            self._expected[rows] = reference.unrounded_product(self._rows(max(rows - 4, 0), rows))
        return is_close(out[-4:], self._expected[rows], adding_error(self._shape.depth))

    def is_right(self, kernel: EightBitKernel, rows: int) -> bool:
        try:
            return self.matches(kernel(self._rows(0, rows), self._arrivals))
        except RuntimeError as error:
            if lacks_kernel(error):
                raise NotAtThisSize from error
            raise

    def proves(self, plan: Plan[EightBitKernel]) -> bool:
        stands_in = Library() not in plan.values() or self.passes(STAND_IN, 1)
        return bool(stands_in) and super().proves(plan)

    def calls(self, kernel: EightBitKernel, rows: int) -> Sequence[Callable[[], object]]:
        calls = [self._rows(0, rows)._replace(weight=weight, bias=None) for weight in self._weights]
        return [functools.partial(kernel, call, self._arrivals) for call in calls]

    def adopt(self, plan: Plan[EightBitKernel]) -> None:
        PLANS[self._shape] = plan
