"""Make a plan by measurement, and prove a plan before it serves."""

import functools
import logging
from collections.abc import Sequence

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.kernels.fp8 import inputs, reference
from sglang_accel_plugins.kernels.fp8.products import Library, lacks_kernel
from sglang_accel_plugins.kernels.fp8.reference import Product
from sglang_accel_plugins.kernels.timing import GraphTimer, copies_to_outgrow_cache
from sglang_accel_plugins.modelopt_fp8.config import PER_TOKEN
from sglang_accel_plugins.modelopt_fp8.linear import Fp8Linear
from sglang_accel_plugins.modelopt_fp8.operators import shards_of
from sglang_accel_plugins.modelopt_fp8.plans import (
    BUCKETS,
    STAND_IN,
    Kernel,
    Plan,
    Shape,
    candidates,
    spell,
)

logger = logging.getLogger(__name__)

_NOISE_SCALE = 0.02
_ADDING_ERROR = 0.005
"""What fast accumulation may lose, as a share of the result. It lost 0.003 at a depth of 14,336."""


def is_close(out: torch.Tensor, exact: torch.Tensor, slack: float = 0.0) -> bool:
    """Whether `out` is about as near to `exact` as its type can be."""
    rounding = (exact.to(out.dtype).float() - exact).norm()
    return bool((out.float() - exact).norm() <= 1.5 * rounding + slack * exact.norm())


def _noise(linear: Fp8Linear, rows: int, seed: int = 0) -> torch.Tensor:
    codes = linear.weight.codes
    noise = codes.new_empty((rows, linear.weight.depth), dtype=linear.dtype)
    return noise.normal_(generator=torch.Generator(codes.device).manual_seed(seed))


def sample_call(linear: Fp8Linear, rows: int) -> Product:
    """Random input for a layer's weight, with a scale that fits it. The layer's own may not."""
    x, weight, scale = _noise(linear, rows), linear.weight, None
    if linear.algorithm == PER_TOKEN:
        x, scale = inputs.quantize_rows(x)
    elif linear.input_scale is not None:
        scale = torch.full_like(linear.input_scale, _NOISE_SCALE)
        x = inputs.quantize(x, scale)
    if linear.gated_scale is None:
        bias = x.new_zeros(weight.width, dtype=linear.dtype)
        return Product(x, scale, weight, bias, linear.dtype)
    return Product(x, scale, weight, None, linear.dtype, linear.gated_scale)


class Bench:
    """Random input for the layers of one shape, and the right answer for the first."""

    def __init__(self, linears: Sequence[Fp8Linear]) -> None:
        first = linears[0]
        assert first.arrivals is not None
        self._arrivals, self._call = first.arrivals, sample_call(first, BUCKETS[-1])
        if first.gated_scale is not None:
            both = reference.unrounded_product(self._rows(0, 1)._replace(gated_scale=None))
            scale = both.square().max() / reference.LARGEST + reference.SMALLEST_SCALE
            self._call = self._call._replace(gated_scale=scale.view(1))
        # Rows do not meet in a product, so the last ones stand for all.
        self._expected = {
            rows: reference.unrounded_product(self._rows(max(rows - 4, 0), rows))
            for rows in {*BUCKETS, *(below + 1 for below in BUCKETS[:-1])}
        }
        count = copies_to_outgrow_cache(first.weight.codes.nbytes)
        self._weights = [linears[i % len(linears)].weight for i in range(max(count, 8))]
        self._failed: set[Kernel] = set()
        self._lacking: set[tuple[Kernel, int]] = set()

    def _rows(self, start: int, stop: int) -> Product:
        x, scale = self._call.x, self._call.x_scale
        if scale is not None and scale.numel() > 1:
            scale = scale[start:stop]
        return self._call._replace(x=x[start:stop], x_scale=scale)

    def proves(self, plan: Plan) -> bool:
        """Run the plan at both ends of each bucket, which compiles all that it can ever need."""
        ends = zip(plan, (0, *BUCKETS), BUCKETS, strict=False)
        tries = [(kernel, rows) for kernel, below, top in ends for rows in (below + 1, top)]
        if Library() in plan:
            tries.append((STAND_IN, 1))
        # Where cuBLAS lacks a kernel, the stand-in serves.
        return all(self._passes(*each) or each in self._lacking for each in tries)

    def proves_shards(self, shards: Sequence[int]) -> bool:
        parts = shards_of(self._call, shards)
        expected = self._expected[BUCKETS[-1]]
        return parts is None or self._is_right(torch.cat(parts, dim=1), expected)

    def _is_right(self, out: torch.Tensor, expected: torch.Tensor) -> bool:
        slack = _ADDING_ERROR * max(self._call.weight.depth / 14336, 1)
        return is_close(out[-len(expected) :], expected, slack)

    def tune(self) -> Plan:
        timer = GraphTimer()

        def microseconds(kernel: Kernel, call: Product) -> float:
            calls = [call._replace(weight=weight, bias=None) for weight in self._weights]
            return timer.median([functools.partial(kernel, c, self._arrivals) for c in calls], 7)

        plan = []
        for rows in BUCKETS:
            call = self._rows(0, rows)
            right = [kernel for kernel in candidates(call) if self._passes(kernel, rows)]
            if not right:
                raise AccelError(
                    f"No kernel multiplies {Shape.of(call)} correctly at {rows} rows. "
                    "The warnings above say why."
                )
            plan.append(min(right, key=functools.partial(microseconds, call=call)))
        return tuple(plan)

    def _passes(self, kernel: Kernel, rows: int) -> bool:
        call, expected = self._rows(0, rows), self._expected[rows]
        if kernel in self._failed or not kernel.fits(call):
            return False
        try:
            if self._is_right(kernel(call, self._arrivals), expected):
                return True
            fault = "its result differs from the reference"
        except Exception as error:  # Such as too little shared memory, or a changed compiler.
            if lacks_kernel(error):
                self._lacking.add((kernel, rows))
                return False
            fault = f"{type(error).__name__}: {error}"
        self._failed.add(kernel)
        logger.warning("Not using %r for %s: %s", spell(kernel), Shape.of(call), fault)
        return False


def prove_inputs(linear: Fp8Linear, rows: int) -> None:
    """Compile and check the kernels that make this layer's FP8 input."""
    x, residual, weight = _noise(linear, rows), _noise(linear, rows, 1), _noise(linear, 1, 2)[0]
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    if linear.algorithm == PER_TOKEN:
        pairs += zip(
            inputs.quantize_rows(x), reference.quantize_rows(x, torch.float32), strict=True
        )
    if linear.input_scale is not None:
        scale = torch.full_like(linear.input_scale, _NOISE_SCALE)
        pairs.append((inputs.quantize(x, scale), reference.quantize(x, scale, torch.float32)))
        for addend in (None, residual) if linear.follows_norm else ():
            given = (x, addend, weight, 1e-5, scale)
            pairs += zip(inputs.norm(*given), reference.norm(*given, torch.float32), strict=True)
    if not all(is_close(ours, exact.float(), 1e-6) for ours, exact in pairs):
        raise AccelError(
            "A kernel that quantizes inputs differs from its reference on this GPU. "
            "Serve with --no-plugin modelopt-fp8."
        )
