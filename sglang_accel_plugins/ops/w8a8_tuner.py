"""How kernels for FP8 and int8 weights are checked and timed."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins.kernels.w8a8 import reference
from sglang_accel_plugins.kernels.w8a8.gemm import (
    FALLBACK,
    ScaledMm,
    lacks_kernel,
    new_tile_counters,
)
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm
from sglang_accel_plugins.ops.checks import accumulation_error, is_close, random_input
from sglang_accel_plugins.ops.w8a8_candidates import PLANS, Shape, W8a8Kernel, candidates
from sglang_accel_plugins.tuning.plans import Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import NotAtThisSize, Tuner


def noise(weight: ByteWeight, m: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Random input for a weight."""
    return random_input(m, weight.k, dtype, weight.codes.device, seed)


class W8a8Tuner(Tuner[W8a8Kernel]):
    """`call` has the most rows of a plan. Timing takes turns with the weights that are `alike`."""

    def __init__(self, call: Gemm, alike: Sequence[ByteWeight]) -> None:
        self.call, self._shape = call, Shape.of(call)
        fitting = {
            m: [kernel for kernel in kernels if kernel.fits(self._rows(0, m))]
            for m, kernels in candidates(self._shape.form).items()
        }
        super().__init__(str(self._shape), str(self._shape), fitting)
        self._counters = new_tile_counters(call.x.device)
        self._expected: dict[int, torch.Tensor] = {}
        count = copies_to_outgrow_cache(call.weight.codes.nbytes)
        self._weights = [alike[i % len(alike)] for i in range(max(count, 8))]

    def _rows(self, start: int, stop: int) -> Gemm:
        x, scale = self.call.x, self.call.x_scale
        if scale is not None and scale.numel() > 1:
            scale = scale[start:stop]
        return self.call._replace(x=x[start:stop], x_scale=scale)

    def matches(self, out: torch.Tensor) -> bool:
        """Whether it is the result for so many rows. They do not meet, so four stand for all."""
        m = len(out)
        if m not in self._expected:
            self._expected[m] = reference.unrounded_gemm(self._rows(max(m - 4, 0), m))
        return is_close(out[-4:], self._expected[m], accumulation_error(self._shape.k))

    def is_right(self, kernel: W8a8Kernel, m: int) -> bool:
        try:
            return self.matches(kernel(self._rows(0, m), self._counters))
        except RuntimeError as error:
            if lacks_kernel(error):
                raise NotAtThisSize from error
            raise

    def validate(self, plan: Plan[W8a8Kernel]) -> bool:
        stands_in = ScaledMm() not in plan.values() or self.passes(FALLBACK, 1)
        return bool(stands_in) and super().validate(plan)

    def calls(self, kernel: W8a8Kernel, m: int) -> Sequence[Callable[[], object]]:
        calls = [self._rows(0, m)._replace(weight=weight, bias=None) for weight in self._weights]
        return [functools.partial(kernel, call, self._counters) for call in calls]

    def adopt(self, plan: Plan[W8a8Kernel]) -> None:
        PLANS[self._shape] = plan
