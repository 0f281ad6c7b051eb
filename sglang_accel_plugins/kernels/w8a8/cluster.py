"""The GEMM for weights of a byte each on Hopper, in CUDA C++: bytes.cu, or else blocks.cu."""

import ctypes
from dataclasses import dataclass
from typing import ClassVar

import torch

from sglang_accel_plugins.kernels.cluster.nvrtc import tensor_map
from sglang_accel_plugins.kernels.cluster.tile import TYPES, Operands, Tile, address
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("results", "bias", "scales", "x_scale", "gated")),
        ("per_group", ctypes.c_float),
        ("x_scale_stride", ctypes.c_uint),
        ("n", ctypes.c_uint),
    )


class _BlocksOutput(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("results", "bias", "scales")),
        *((name, ctypes.c_uint) for name in ("row_group", "blocks")),
    )


@dataclass(frozen=True)
class Cluster(Tile):
    name: ClassVar[str] = "cluster"

    def operands(self, call: Gemm) -> Operands:
        if call.x_scale is None:
            kernel, flag = ("w8a16_cluster_gemm", "blocks.cu"), "BF16"
            holds, types, instruction = call.dtype == torch.bfloat16, TYPES[call.dtype], "wgmma-rs"
        else:
            kernel, flag = ("w8a8_cluster_gemm", "bytes.cu"), "GATED"
            holds, instruction = call.gated_scale is not None, "wgmma-ss"
            types = "s8" if call.x.dtype == torch.int8 else "e4m3"
        macros = ((flag, int(holds)),)
        return Operands(*kernel, macros, call.dtype, types, self.block_k, instruction)

    def fits(self, call: Gemm, m: int) -> bool:
        weight = call.weight
        return (
            call.dtype in TYPES
            and (call.x_scale is not None or self._fits_blocks(weight))
            and not (weight.n % 16 or weight.k % 128)
            and weight.n <= 1 << 20
            and self.can_launch(self.operands(call), weight.n, weight.k)
        )

    def _fits_blocks(self, weight: ByteWeight) -> bool:
        """A block's sums take registers of their own."""
        return (
            weight.column_group == 128
            and self.block_k % (128 * self.warps_k) == 0
            and self.sums <= 64
            and self.has_registers(self.sums + self.block_m // 2 + 16)
        )

    def __call__(self, call: Gemm, counters: torch.Tensor) -> torch.Tensor:
        weight, out, (n, k) = call.weight, call.new_result(), call.weight.codes.shape
        # Of each 16 columns, TMA takes the eight even ones first. If gated, those are the gates.
        strides = (2 * k, k, 16 * k) if call.gated_scale is None else (k, n // 2 * k, 8 * k)
        sizes, box = (
            (64, 8, 2, n // 16, k // 128),
            (64, 8, 2, self.block_n // 16, self.block_k // 128),
        )
        codes = tensor_map(weight.codes.data_ptr(), 2, sizes, (*strides, 128), box, 128)
        problem = (len(out), n, self.steps(k))
        self.launch(self.operands(call), (codes, codes), call.x, _output(call, out), problem)
        return out


def _output(call: Gemm, out: torch.Tensor) -> ctypes.Structure:
    weight = call.weight
    shared = map(address, (out, call.bias, weight.scales))
    if call.x_scale is None:
        return _BlocksOutput(*shared, weight.row_group, weight.k // 128)
    scales = map(address, (call.x_scale, call.gated_scale))
    return _Output(*shared, *scales, 1 / weight.row_group, call.x_scale.numel() > 1, weight.n)
