"""The GEMM for packed weights on Hopper, in CUDA C++: cuda/packed.cu."""

import ctypes
import functools
from dataclasses import dataclass
from typing import ClassVar

import torch

from sglang_accel_plugins.kernels.cluster.nvrtc import tensor_map
from sglang_accel_plugins.kernels.cluster.tile import TYPES, Operands, Tile, address
from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

MAX_MMA_TOKENS = 16
"""Taller tiles run on `wgmma`."""


class _Output(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("results", "bias", "fp8_scales", "token_scales")
    )


@dataclass(frozen=True)
class PackedTile(Tile):
    """A tile of a kernel that dequantizes with codes.cuh."""

    kernel: ClassVar[tuple[str, str]]
    """Its name and its file."""

    @property
    def on_mma(self) -> bool:
        return self.block_m <= MAX_MMA_TOKENS

    def operands(self, weight: PackedWeight) -> Operands:
        traits = (weight.bits, weight.kind, weight.kernel_group, weight.gated, weight.in_fp8)
        return _operands(self.kernel, self.block_k, self.on_mma, weight.affine.dtype, *traits)

    def fits(self, weight: PackedWeight, m: int) -> bool:
        group = weight.kernel_group
        return (
            weight.packing == 32
            and weight.bits in ((4,) if weight.in_fp8 else (4, 8))
            and not (weight.in_fp8 and self.on_mma)
            and group >= 16
            and group.bit_count() == 1
            and (group >= weight.k or max(group, self.block_k) % min(group, self.block_k) == 0)
            and max(self.rows(weight), self.block_n // 2) <= 256  # The longest side of a TMA box.
            and self.can_launch(self.operands(weight), weight.n, weight.k)
        )

    def rows(self, weight: PackedWeight) -> int:
        """Of words, in a stage."""
        return self.block_k * weight.bits // 32

    def maps(self, weight: PackedWeight) -> tuple[object, object]:
        """Of the words and the affine. An element has two columns, so that a box can be wide."""
        n, (*experts, rows, _) = weight.n, weight.words.shape

        def by_row(tensor: torch.Tensor, rows: int, in_box: int) -> object:
            sizes, box = (n // 2, rows, *(experts or [1])), (self.block_n // 2, in_box, 1)
            return tensor_map(tensor.data_ptr(), 8, sizes, (4 * n, 4 * n * rows), box)

        groups = -(-self.block_k // weight.kernel_group)
        affine = by_row(weight.affine, weight.k // weight.group, groups)
        if not self.on_mma:
            return by_row(weight.words, rows, self.rows(weight)), affine
        sizes, strides = (8, rows, n // 16, *experts), (4 * n, 64, 4 * n * rows)
        box, axes = (8, self.rows(weight), self.block_n // 16, 1), len(sizes)
        layout = (sizes, strides[: axes - 1], box[:axes])
        return tensor_map(weight.words.data_ptr(), 8, *layout, 64), affine


class Cluster(PackedTile):
    name: ClassVar[str] = "cluster"
    kernel = ("wna16_cluster_gemm", "packed.cu")

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        out = weight.new_result(len(x))
        x, token_scales = fp8_tokens.parts(x) if weight.in_fp8 else (x, None)
        output = _Output(*map(address, (out, bias, weight.fp8_scales, token_scales)))
        problem = (len(x), weight.n, self.steps(weight.k))
        self.launch(self.operands(weight), self.maps(weight), x, output, problem)
        return launch.quantize_carried(out) if weight.gated and weight.in_fp8 else out


@functools.cache
def _operands(
    kernel: tuple[str, str],
    block_k: int,
    on_mma: bool,
    dtype: torch.dtype,
    bits: int,
    kind: str,
    group: int,
    gated: bool,
    in_fp8: bool,
) -> Operands:
    flags = {"GATED": gated, "IN_FP8": in_fp8, "BF16": dtype == torch.bfloat16}
    macros = {"BITS": bits, "KIND": kind.upper(), "GROUP": group}
    return Operands(
        *kernel,
        (*macros.items(), *((name, int(flag)) for name, flag in flags.items())),
        dtype,
        "e4m3" if in_fp8 else TYPES[dtype],
        block_k * bits // 8 + 4 * -(-block_k // group),
        "mma" if on_mma else "wgmma-rs",
    )
