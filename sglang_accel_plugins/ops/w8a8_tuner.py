"""How kernels for FP8 and int8 weights are checked and timed."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from sglang_accel_plugins.kernels.gpu import Hardware
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.w8a8.cluster import Cluster
from sglang_accel_plugins.kernels.w8a8.gemm import (
    FALLBACK,
    Dequantize,
    Gated,
    ScaledMm,
    SplitK,
    lacks_kernel,
)
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm, unrounded_gemm
from sglang_accel_plugins.ops.checks import accumulation_error, is_close
from sglang_accel_plugins.ops.w8a8 import PLANS, Shape
from sglang_accel_plugins.ops.w8a8_candidates import W8a8Kernel, candidates
from sglang_accel_plugins.tuning.plans import Plan
from sglang_accel_plugins.tuning.timing import copies_to_outgrow_cache
from sglang_accel_plugins.tuning.tuner import NotAtThisSize, Tuner


class W8a8Tuner(Tuner[W8a8Kernel]):
    kinds = (Cluster, SplitK, Gated, ScaledMm, Dequantize)

    def __init__(
        self, sample: Callable[[int], Gemm], alike: Sequence[ByteWeight], gpu: Hardware
    ) -> None:
        """`sample` makes a call of M random tokens. Timing cycles through the weights `alike`."""
        self._sample, self._alike = functools.cache(sample), alike
        self._shape = Shape.of(call := self._sample(1))
        name = str(self._shape)
        super().__init__(name, name, candidates(call, gpu))
        self._counters = new_tile_counters(call.x.device)
        self._expected: dict[int, torch.Tensor] = {}

    def matches(self, out: torch.Tensor) -> bool:
        """Whether it is the result of `sample`. Only the last four tokens count, to save time."""
        if (m := len(out)) not in self._expected:
            call = self._sample(m)
            scale = None if call.x_scale is None else call.x_scale[-4:]
            self._expected[m] = unrounded_gemm(call._replace(x=call.x[-4:], x_scale=scale))
        return is_close(out[-4:], self._expected[m], accumulation_error(self._shape.k))

    def fits(self, kernel: W8a8Kernel, m: int) -> bool:
        return kernel.fits(self._sample(1), m)

    def compilations(self, kernel: W8a8Kernel) -> Mapping[Hashable, Callable[[], object]]:
        call = self._sample(1)
        if isinstance(kernel, Cluster):
            return kernel.compilations(kernel.operands(call))
        if not isinstance(kernel, SplitK):
            return {}
        return {replace(kernel, split_k=1): functools.partial(kernel, call, self._counters)}

    def is_right(self, kernel: W8a8Kernel, m: int) -> bool:
        family = kernel.family if isinstance(kernel, Cluster) else [kernel]
        try:
            return all(self.matches(each(self._sample(m), self._counters)) for each in family)
        except RuntimeError as error:
            if lacks_kernel(error):
                raise NotAtThisSize from error
            raise

    def validate(self, plan: Plan[W8a8Kernel]) -> bool:
        """Also the fallback for cuBLAS, which must not have to compile during a request."""
        has_fallback = ScaledMm() not in plan.values() or self.passes(FALLBACK, 1)
        return bool(has_fallback) and super().validate(plan)

    def calls(self, kernel: W8a8Kernel, m: int) -> Sequence[Callable[[], object]]:
        call, alike = self._sample(m), self._alike
        count = max(copies_to_outgrow_cache(call.weight.codes.nbytes), 8)
        calls = [call._replace(weight=alike[i % len(alike)], bias=None) for i in range(count)]
        return [functools.partial(kernel, call, self._counters) for call in calls]

    def adopt(self, plan: Plan[W8a8Kernel]) -> None:
        PLANS[self._shape] = plan
