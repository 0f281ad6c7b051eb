"""The kernels for a `Gemm`. Tensors have to be dense, and to have at least one token.

`fits` says whether a kernel can compute a call like the given one at `m` tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import triton
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.pdl import pdl_options
from sglang_accel_plugins.kernels.split_k import MAX_SPLIT_TILES
from sglang_accel_plugins.kernels.w8a8.gated_kernel import gated_kernel
from sglang_accel_plugins.kernels.w8a8.gemm_kernels import (
    dequantize_kernel,
    split_k_kernel,
    spread_kernel,
)
from sglang_accel_plugins.kernels.w8a8.reference import Gemm


@dataclass(frozen=True)
class SplitK:
    """Our kernel, which takes every shape. `split_k` programs share each output tile."""

    name: ClassVar[str] = "few-rows"

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int

    def tiles(self, call: Gemm, m: int) -> tuple[int, int]:
        return triton.cdiv(m, self.block_m), triton.cdiv(call.weight.n, self.block_n)

    def fits(self, call: Gemm, m: int) -> bool:
        down, across = self.tiles(call, m)
        stage_bytes = self.block_k * (self.block_n + self.block_m * call.x.element_size())
        return (
            self.stages * stage_bytes <= gpu.hardware().shared_bytes
            and (call.x_scale is not None or call.weight.column_group % self.block_k == 0)
            and (self.split_k == 1 or down * across <= MAX_SPLIT_TILES)
            and self.split_k <= triton.cdiv(call.weight.k, self.block_k)
        )

    def __call__(self, call: Gemm, counters: torch.Tensor) -> torch.Tensor:
        weight, out = call.weight, call.new_result()
        all_steps = triton.cdiv(weight.k, self.block_k)
        steps = triton.cdiv(all_steps, self.split_k)
        (down, across), split_k = self.tiles(call, len(out)), triton.cdiv(all_steps, steps)
        cells = down * across * split_k * self.block_m * self.block_n if split_k > 1 else 1
        split_k_kernel[down, across, split_k](
            call.x,
            call.x_scale,
            weight.codes.view(torch.int16) if call.x_scale is None else weight.codes,
            weight.scales,
            # One compiled kernel serves both cases.
            out.new_empty(1, dtype=call.dtype) if call.bias is None else call.bias,
            call.gated_scale,
            out,
            out.new_empty(cells, dtype=torch.float32),
            counters,
            len(call.x),
            weight.n,
            weight.k,
            steps,
            int(call.x_scale is not None and call.x_scale.numel() > 1),
            weight.row_group,
            int(call.bias is not None),
            COLUMN_GROUP=weight.column_group if call.x_scale is None else 0,
            BLOCK_M=self.block_m,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            num_warps=self.warps,
            num_stages=self.stages,
            **pdl_options(),
        )
        return out


@dataclass(frozen=True)
class Gated:
    """Our kernel for gate and up at large M. Its epilogue is SiLU-and-multiply."""

    name: ClassVar[str] = "gated"

    def fits(self, call: Gemm, m: int) -> bool:
        return (
            call.gated_scale is not None
            and not (call.weight.n % 32 or call.weight.k % 16)
            and gpu.has_pdl()  # TMA came with it.
            and gpu.hardware().shared_bytes >= 210 << 10
        )

    def __call__(self, call: Gemm, counters: torch.Tensor) -> torch.Tensor:
        weight, out, tile = call.weight, call.new_result(), 128
        tiles = triton.cdiv(len(out), tile) * triton.cdiv(out.shape[1], tile)
        gated_kernel[min(tiles, gpu.hardware().sms),](
            TensorDescriptor.from_tensor(call.x, [tile, tile]),
            call.x_scale,
            TensorDescriptor.from_tensor(weight.codes.view(2, -1, weight.k), [2, tile, tile]),
            weight.scales,
            call.gated_scale,
            TensorDescriptor.from_tensor(out, [tile, tile]),
            *out.shape,
            weight.k,
            TILE=tile,
            num_warps=8,
            num_stages=4,
        )
        return out


@dataclass(frozen=True)
class ScaledMm:
    """torch's FP8 GEMM. It is fastest with one scale for each operand, and else takes vectors."""

    name: ClassVar[str] = "torch"

    def fits(self, call: Gemm, m: int) -> bool:
        return call.x.dtype == FP8 and not (call.weight.n % 16 or call.weight.k % 16)

    def __call__(self, call: Gemm, counters: torch.Tensor) -> torch.Tensor:
        assert call.x_scale is not None
        x, weight = call.x, call.weight
        if call.gated_scale is not None:
            # bf16, since the up half is off by the ratio of the scales and could overflow fp16.
            both = _multiply(call, call.x_scale, weight.scales[0], torch.bfloat16)
            return launch.silu_mul_static(both, weight.scales, call.gated_scale)
        if call.x_scale.numel() == 1 == weight.scales.numel():
            return _multiply(call, call.x_scale, weight.scales[0], call.dtype)
        by_row, by_output = _spread(call.x_scale, len(x)), _spread(weight.scales, weight.n)
        return _multiply(call, by_row.view(-1, 1), by_output.view(1, -1), call.dtype)


def lacks_kernel(error: Exception) -> bool:
    """Whether `ScaledMm` failed, before running anything, since cuBLAS lacks these sizes."""
    return "CUBLAS_STATUS_NOT_SUPPORTED" in str(error)


FALLBACK = SplitK(128, 64, 128, 4, 4, 1)
"""For the token counts at which cuBLAS has no kernel. Only trying shows which those are."""


def or_fallback(
    kernel: Callable[[Gemm, torch.Tensor], torch.Tensor], call: Gemm, counters: torch.Tensor
) -> torch.Tensor:
    try:
        return kernel(call, counters)
    except RuntimeError as error:
        if not lacks_kernel(error):
            raise
        return FALLBACK(call, counters)


def shard_gemms(call: Gemm, shards: Sequence[int]) -> list[torch.Tensor]:
    """One of torch's GEMMs for each shard. `x` and each shard have a single scale."""
    assert call.x_scale is not None
    weight, results, start = call.weight, [], 0
    # cuBLAS wants a scale's address to be a multiple of 16.
    scales = _spread(weight.scales, 4 * weight.scales.numel()).view(-1, 4)
    for stop in itertools.accumulate(shards):
        part = call._replace(
            weight=weight._replace(codes=weight.codes[start:stop]),
            bias=None if call.bias is None else call.bias[start:stop],
        )
        scale = scales[start // weight.row_group, :1]
        results.append(_multiply(part, call.x_scale, scale, call.dtype))
        start = stop
    return results


def _multiply(
    call: Gemm, x_scale: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    # Fast accumulation, as in SGLang's own FP8 GEMM and in our kernel.
    return torch._scaled_mm(
        call.x, call.weight.codes.T, x_scale, scale, call.bias, None, dtype, use_fast_accum=True
    )


def _spread(scales: torch.Tensor, count: int) -> torch.Tensor:
    if scales.numel() == count:
        return scales
    out, group = scales.new_empty(count), count // scales.numel()
    grid = (triton.cdiv(count, 1024),)
    spread_kernel[grid](scales, out, count, group, TILE=1024)
    return out


@dataclass(frozen=True)
class Dequantize:
    """For 16-bit activations: the weight is dequantized for a moment, and cuBLAS multiplies."""

    name: ClassVar[str] = "unpack"

    def fits(self, call: Gemm, m: int) -> bool:
        return call.x_scale is None

    def __call__(self, call: Gemm, counters: torch.Tensor) -> torch.Tensor:
        weight = call.weight
        wide = torch.empty_like(weight.codes, dtype=call.dtype)
        dequantize_kernel[weight.n, triton.cdiv(weight.k, 2048)](
            weight.codes,
            weight.scales,
            wide,
            weight.k,
            weight.row_group,
            COLUMN_GROUP=weight.column_group,
            TILE=2048,
        )
        return functional.linear(call.x, wide, call.bias)
