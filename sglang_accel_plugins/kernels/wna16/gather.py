"""Bring activations into the order of a weight's sorted columns, for GPTQ's act-order."""

import torch
import triton
import triton.language as tl

from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.pdl import pdl_begin, pdl_options

_TILE = 1024


@triton.jit
def gather_kernel(
    x_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS_IN_ROW: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (rows of the result, tiles of K). With `ids_ptr`, a row is an expert's slot."""
    pdl_begin(PDL, False)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if ids_ptr is not None:
        expert = tl.load(ids_ptr + row)
        order_ptr += tl.where((expert >= 0) & (expert < EXPERTS), expert, 0) * K
    source = row // SLOTS_IN_ROW * WIDTH + tl.load(order_ptr + column, column < K, 0)
    tl.store(out_ptr + row * K + column, tl.load(x_ptr + source), column < K)
    if scales_ptr is not None and tl.program_id(1) == 0:
        tl.store(out_scales_ptr + row, tl.load(scales_ptr + row))


def gather(x: torch.Tensor, order: torch.Tensor, ids: torch.Tensor | None = None) -> torch.Tensor:
    """x[:, order], for 16 bits or `fp8_tokens`. With `ids`, each slot gets its expert's order."""
    k, rows = order.shape[-1], len(x) if ids is None else ids.numel()
    out = x.new_empty((rows, k))
    is_carried = x.dtype == fp8_tokens.CARRIER
    gather_kernel[rows, -(-k // _TILE)](
        *(fp8_tokens.parts(x) if is_carried else (x, None)),
        *(fp8_tokens.parts(out) if is_carried else (out, None)),
        order,
        ids,
        x.shape[1],
        k,
        order.numel() // k,
        rows // len(x),
        _TILE,
        **pdl_options(len(x) if ids is None else len(ids)),
    )
    return out
