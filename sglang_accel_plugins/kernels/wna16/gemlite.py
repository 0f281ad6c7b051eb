"""gemlite's own kernels.

They are launched directly and not through gemlite's autotuner, which tunes on first use and keeps
its state for the whole process. They add into fp32 here: with 16-bit atomics, as gemlite runs
them, every partial sum would be rounded to 16 bits.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

_TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def _fits(weight: PackedWeight, m: int, n: int, k: int, group_k: int) -> bool:
    """Tiles of `n` by `k` must be whole: gemlite reads scales unmasked, one group at a time."""
    return (
        (weight.kind, weight.activations) == ("plain", "16-bit")
        and weight.n % n == 0
        and weight.k % k == 0
        and weight.group % group_k == 0
        and max(weight.words.numel(), m * weight.n) < 1 << 31
    )


def _arguments(x: torch.Tensor, weight: PackedWeight, out: torch.Tensor) -> dict[str, Any]:
    """What both kernels take."""
    return {
        "a_ptr": x,
        "b_ptr": weight.words,
        "c_ptr": out,
        "scales_ptr": weight.affine,
        "zeros_ptr": weight.affine.flatten()[1:],
        "scales_a_ptr": None,
        "M": len(x),
        "N": weight.n,
        "K": weight.k,
        "W_nbits": weight.bits,
        "group_size": weight.group,
        "unpack_mask": (1 << weight.bits) - 1,
        "elements_per_sample": weight.packing // weight.bits,
        "type_id": 0,
        "stride_am": weight.k,
        "stride_ak": 1,
        "stride_bk": weight.n,
        "stride_bn": 1,
        "stride_cm": weight.n,
        "stride_cn": 1,
        "stride_meta_a_m": 0,
        "stride_meta_a_g": 0,
        "stride_meta_g": 2 * weight.n,
        "stride_meta_n": 2,
        "input_dtype": _TRITON_TYPES[x.dtype],
        "output_dtype": tl.float32,
        "acc_dtype": tl.float32,
        "meta_dtype": _TRITON_TYPES[x.dtype],
        "channel_scale_mode": 0,
        "W_group_mode": 4,  # code * scale + offset
        "zero_is_scalar": False,
        "data_contiguous": True,
        "A_load_order": 0,
        "EVEN_K": True,
        "EVEN_N": True,
    }


def _finish(out: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    out = (out if bias is None else out + bias).to(weight.affine.dtype)
    return launch.silu_mul(out) if weight.gated else out


@dataclass(frozen=True)
class GemliteGemv:
    """gemlite's GEMV_REVSPLITK, for one token."""

    name: ClassVar[str] = "gemlite-gemv"

    block_n: int
    block_k: int
    warps: int

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return _fits(weight, m, self.block_n, 2 * self.block_k, 2 * self.block_k)

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        from gemlite.triton_kernels.gemv_revsplitK_kernels import gemv_INT_revsplitK_kernel

        out = x.new_zeros((len(x), weight.n), dtype=torch.float32)
        grid = (len(x) * weight.n // self.block_n, weight.k // (2 * self.block_k))
        gemv_INT_revsplitK_kernel.fn[grid](
            **_arguments(x, weight, out),
            use_prehook=False,
            BLOCK_SIZE_M=1,
            BLOCK_SIZE_N=self.block_n,
            BLOCK_SIZE_K=self.block_k,
            dot_prod_mode=0,
            num_warps=self.warps,
            num_stages=1,
        )
        return _finish(out, weight, bias)


@dataclass(frozen=True)
class GemliteGemm:
    """gemlite's GEMM_SPLITK."""

    name: ClassVar[str] = "gemlite-gemm"

    block_m: int
    block_n: int
    block_k: int
    split_k: int

    def fits(self, weight: PackedWeight, m: int) -> bool:
        return _fits(weight, m, self.block_n, self.block_k * self.split_k, self.block_k)

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        from gemlite.triton_kernels.gemm_splitK_kernels import gemm_splitK_INT_kernel

        out = x.new_zeros((len(x), weight.n), dtype=torch.float32)
        grid = (-(-len(x) // self.block_m) * weight.n // self.block_n, self.split_k)
        gemm_splitK_INT_kernel.fn.fn[grid](
            **_arguments(x, weight, out),
            M_CLOSEST=0,
            a_sizeof=x.element_size(),
            b_sizeof=weight.words.element_size(),
            load_scales_as_block=False,
            BLOCK_SIZE_M=self.block_m,
            BLOCK_SIZE_N=self.block_n,
            BLOCK_SIZE_K=self.block_k,
            GROUP_SIZE_M=8,
            SPLIT_K=self.split_k,
            NUM_STAGES=1,
            EVEN_M=False,
            use_tma=False,
            num_warps=4,
            num_stages=1,
        )
        return _finish(out, weight, bias)


def gemlite_candidates(m: int) -> list[GemliteGemv | GemliteGemm]:
    """The launch settings that the tuner tries for `m` tokens."""
    if m == 1:
        return [GemliteGemv(128, 16, 1), GemliteGemv(256, 32, 2)]
    return [GemliteGemm(max(triton.next_power_of_2(m), 16), 64, 64, 8)] if m <= 64 else []
