"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda

from sglang_accel_plugins.kernels import gpu

MAX_PDL_TOKENS = 256


def pdl_options(tokens: int = 1) -> dict[str, Any]:
    """The launch options. PDL shortens decode steps, and most prefills were slower with it."""
    pdl = tokens <= MAX_PDL_TOKENS and gpu.has_pdl()
    return {"PDL": pdl, "launch_pdl": pdl}


@triton.jit
def pdl_begin(PDL: tl.constexpr, EAGER: tl.constexpr = True) -> None:
    """Wait for the kernel before this one, and let the next one start.

    Without EAGER, the next one starts early only for up to 4 tokens. A WnA16 GEMM would crowd
    onto the SMs that this kernel leaves idle: at 32 tokens, it then took 47 µs in place of 33.
    """
    if PDL:
        cuda.gdc_wait()
        if EAGER or tl.num_programs(0) <= 4:
            cuda.gdc_launch_dependents()
