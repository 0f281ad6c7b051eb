"""The GEMM for 8-bit weights and activations on Hopper, in CUDA C++: bytes.cu."""

import ctypes
from dataclasses import dataclass
from typing import ClassVar

import torch

from sglang_accel_plugins.kernels.cluster.nvrtc import tensor_map
from sglang_accel_plugins.kernels.cluster.tile import TYPES, Operands, Tile, address
from sglang_accel_plugins.kernels.w8a8.reference import Gemm


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("results", "bias", "scales", "x_scale", "gated")),
        ("per_group", ctypes.c_float),
        ("x_scale_stride", ctypes.c_uint),
        ("n", ctypes.c_uint),
    )


@dataclass(frozen=True)
class Cluster(Tile):
    name: ClassVar[str] = "cluster"

    def operands(self, call: Gemm) -> Operands:
        types = "s8" if call.x.dtype == torch.int8 else "e4m3"
        macros = (("GATED", int(call.gated_scale is not None)),)
        return Operands(
            "w8a8_cluster_gemm", "bytes.cu", macros, call.dtype, types, self.block_k, "wgmma-ss"
        )

    def fits(self, call: Gemm, m: int) -> bool:
        weight = call.weight
        return (
            call.x_scale is not None
            and call.dtype in TYPES
            and not (weight.n % 16 or weight.k % 128)
            and weight.n <= 1 << 20
            and self.can_launch(self.operands(call), weight.n, weight.k)
        )

    def __call__(self, call: Gemm, counters: torch.Tensor) -> torch.Tensor:
        assert call.x_scale is not None
        weight, out, (n, k) = call.weight, call.new_result(), call.weight.codes.shape
        # Of each 16 columns, TMA takes the eight even ones first. If gated, those are the gates.
        strides = (2 * k, k, 16 * k) if call.gated_scale is None else (k, n // 2 * k, 8 * k)
        sizes, box = (
            (64, 8, 2, n // 16, k // 128),
            (64, 8, 2, self.block_n // 16, self.block_k // 128),
        )
        codes = tensor_map(weight.codes.data_ptr(), 2, sizes, (*strides, 128), box, 128)
        tensors = (out, call.bias, weight.scales, call.x_scale, call.gated_scale)
        output = _Output(*map(address, tensors), 1 / weight.row_group, call.x_scale.numel() > 1, n)
        self.launch(
            self.operands(call), (codes, codes), call.x, output, (len(out), n, self.steps(k))
        )
        return out
