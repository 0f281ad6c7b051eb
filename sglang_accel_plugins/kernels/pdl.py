"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

MAX_PDL_TOKENS = 256


@functools.cache
def _is_hopper_or_later() -> bool:
    return torch.cuda.get_device_capability()[0] >= 9


def pdl_options(tokens: int = 1) -> dict[str, Any]:
    """The launch options. PDL shortens decode steps, and prefill was slower with it."""
    pdl = tokens <= MAX_PDL_TOKENS and _is_hopper_or_later()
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
