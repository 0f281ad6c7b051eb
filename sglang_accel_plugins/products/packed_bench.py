"""How kernels for packed weights are checked and timed."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins.kernels.fused import Tiled, new_arrivals
from sglang_accel_plugins.kernels.packed import PackedWeight, reference_product
from sglang_accel_plugins.kernels.timing import copies_to_outgrow_cache
from sglang_accel_plugins.products.packed import PLANS, PackedKernel, Shape
from sglang_accel_plugins.products.plans import Choices, Plan
from sglang_accel_plugins.products.tuning import Bench


def fitting(choices: Choices[PackedKernel], weight: PackedWeight) -> Choices[PackedKernel]:
    return {rows: [k for k in kernels if k.fits(weight, rows)] for rows, kernels in choices.items()}


def file_name(weight: PackedWeight) -> str:
    return f"{Shape.of(weight)}-{str(weight.affine.dtype).removeprefix('torch.')}"


class PackedBench(Bench[PackedKernel]):
    def __init__(self, weight: PackedWeight, choices: Choices[PackedKernel]) -> None:
        super().__init__(str(Shape.of(weight)), file_name(weight), fitting(choices, weight))
        self._weight = weight
        device, dtype = weight.affine.device, weight.affine.dtype
        generator = torch.Generator(device).manual_seed(0)
        size = (max(choices), weight.depth)
        self._x = torch.randn(size, generator=generator, device=device, dtype=dtype)
        self._expected = reference_product(self._x, weight)
        self._arrivals = new_arrivals(device)

    @functools.cached_property
    def _copies(self) -> list[PackedWeight]:
        weight = self._weight
        count = copies_to_outgrow_cache(weight.words.nbytes + weight.affine.nbytes)
        return [weight, *(weight.clone() for _ in range(count - 1))]

    def is_right(self, kernel: PackedKernel, rows: int) -> bool:
        out = kernel(self._x[:rows], self._weight, None, self._arrivals).float()
        expected, limits = self._expected[:rows].float(), torch.finfo(self._x.dtype)
        return bool((out - expected).norm() <= 2 * limits.eps * expected.norm() + limits.tiny)

    def calls(self, kernel: PackedKernel, rows: int) -> Sequence[Callable[[], object]]:
        x = self._x[:rows]
        return [functools.partial(kernel, x, copy, None, self._arrivals) for copy in self._copies]

    def adopt(self, plan: Plan[PackedKernel]) -> None:
        PLANS[Shape.of(self._weight)] = plan

    def worth_trying(self, kernel: PackedKernel, rows: int) -> bool:
        if isinstance(kernel, Tiled) and kernel.splits > 1:
            down, across = kernel.tiles(self._weight, rows)
            processors = torch.cuda.get_device_properties(self._x.device).multi_processor_count
            # Splitting serves to fill the GPU. Beyond that it only adds traffic.
            return bool(down * across * kernel.splits * kernel.warps <= 32 * processors)
        return True
