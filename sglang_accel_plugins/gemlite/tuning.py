"""Make a plan by measurement, and prove a plan before it serves."""

import functools
import logging

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.gemlite.plans import BUCKETS, Kernel, Plan, Shape, candidates, spell
from sglang_accel_plugins.kernels.fused import Fused, new_arrivals
from sglang_accel_plugins.kernels.packed import PackedWeight, reference_product
from sglang_accel_plugins.kernels.timing import GraphTimer, copies_to_outgrow_cache

logger = logging.getLogger(__name__)


class Bench:
    """Random input for one weight, and the right answer."""

    def __init__(self, weight: PackedWeight) -> None:
        self._weight = weight
        device, dtype = weight.affine.device, weight.affine.dtype
        generator = torch.Generator(device).manual_seed(0)
        size = (BUCKETS[-1], weight.depth)
        self._x = torch.randn(size, generator=generator, device=device, dtype=dtype)
        self._expected = reference_product(self._x, weight)
        self._arrivals = new_arrivals(device)
        self._failed: set[Kernel] = set()

    def proves(self, plan: Plan) -> bool:
        """Run the plan at both ends of each bucket, which compiles all that it can ever need."""
        ends = zip(plan, (0, *BUCKETS), BUCKETS, strict=False)
        return all(self._passes(k, below + 1) and self._passes(k, top) for k, below, top in ends)

    def tune(self) -> Plan:
        weight, timer = self._weight, GraphTimer()
        count = copies_to_outgrow_cache(weight.words.nbytes + weight.affine.nbytes)
        copies = [weight, *(weight.clone() for _ in range(count - 1))]

        def microseconds(kernel: Kernel, rows: int, repeats: int) -> float:
            run = functools.partial(kernel, self._x[:rows], bias=None, arrivals=self._arrivals)
            return timer.median([functools.partial(run, copy) for copy in copies], repeats)

        plan = []
        for rows in BUCKETS:
            right = [
                k for k in candidates(rows) if self._worth_trying(k, rows) and self._passes(k, rows)
            ]
            if not right:
                raise AccelError(
                    f"No kernel multiplies {Shape.of(weight)} correctly at {rows} rows. "
                    "The warnings above say why."
                )
            finalists = sorted(right, key=lambda kernel: microseconds(kernel, rows, 2))[:3]
            plan.append(min(finalists, key=lambda kernel: microseconds(kernel, rows, 9)))
        return tuple(plan)

    def _worth_trying(self, kernel: Kernel, rows: int) -> bool:
        if kernel in self._failed or not kernel.fits(self._weight, rows):
            return False
        if isinstance(kernel, Fused) and kernel.splits > 1:
            down, across = kernel.tiles(self._weight, rows)
            processors = torch.cuda.get_device_properties(self._x.device).multi_processor_count
            # Splitting serves to fill the GPU. Beyond that it only adds traffic.
            return bool(down * across * kernel.splits * kernel.warps <= 32 * processors)
        return True

    def _passes(self, kernel: Kernel, rows: int) -> bool:
        try:
            out = kernel(self._x[:rows], self._weight, None, self._arrivals).float()
        except Exception as error:  # Such as too little shared memory, or a changed compiler.
            fault = f"{type(error).__name__}: {error}"
        else:
            expected, limits = self._expected[:rows].float(), torch.finfo(self._x.dtype)
            allowed = 2 * limits.eps * expected.norm() + limits.tiny
            if (out - expected).norm() <= allowed:
                return True
            fault = "its result differs from the reference"
        self._failed.add(kernel)
        logger.warning("Not using %r for %s: %s", spell(kernel), Shape.of(self._weight), fault)
        return False
