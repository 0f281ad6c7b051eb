"""The kernels that tuning may choose for the weight-only schemes."""

from sglang_accel_plugins.kernels.fused import EarlyFused
from sglang_accel_plugins.products.packed import PackedKernel
from sglang_accel_plugins.products.packed_choices import UNPACK, fused_kernels, hopper_kernels
from sglang_accel_plugins.products.plans import Choices

_ROWS = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)


def choices(on_hopper: bool) -> Choices[PackedKernel]:
    # Only unpacking takes any number of rows.
    return {rows: _kernels(rows, on_hopper) for rows in _ROWS} | {_ROWS[-1] + 1: UNPACK}


def _kernels(rows: int, on_hopper: bool) -> list[PackedKernel]:
    kernels = fused_kernels(rows, EarlyFused) if rows <= (8 if on_hopper else 512) else []
    return kernels + (hopper_kernels(rows) if on_hopper else []) + UNPACK
