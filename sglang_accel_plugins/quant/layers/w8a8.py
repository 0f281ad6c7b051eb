"""A linear layer with the checkpoint's FP8 values as they are."""

import math
from collections.abc import Sequence

import torch

from sglang_accel_plugins import (
    Checkpoint,
    LinearImplementation,
    LinearLayer,
    Norm,
    StaticFp8,
    StoredLinear,
    StoredMatrix,
)
from sglang_accel_plugins.kernels.layout import as_rows
from sglang_accel_plugins.kernels.w8a8 import reference
from sglang_accel_plugins.kernels.w8a8.reference import FP8, ByteWeight, Gemm
from sglang_accel_plugins.quant.formats.modelopt import tensors
from sglang_accel_plugins.quant.formats.modelopt.config import BLOCKS, PER_TOKEN, STATIC


class Fp8Linear(StoredLinear):
    def __init__(self, layer: LinearLayer, checkpoint: Checkpoint) -> None:
        self.algorithm, self.dtype = checkpoint.algorithm, layer.dtype
        self.shards = layer.shards
        self._block = checkpoint.group_size or 0
        # The largest groups that no shard's or rank's edge cuts through.
        rows, columns = math.gcd(*layer.shards), layer.inputs
        if self.algorithm == PER_TOKEN:
            rows = 1
        elif self.algorithm == BLOCKS:
            rows, columns = math.gcd(rows, self._block), math.gcd(columns, self._block, 128)
        codes = torch.zeros((layer.outputs, layer.inputs), dtype=FP8, device=layer.device)
        groups = (layer.outputs // rows, layer.inputs // columns)
        self.weight = ByteWeight(codes, self._ones(groups, layer), rows, columns)

        static = self.algorithm == STATIC
        self.scale_names = ("weight_scale", "input_scale") if static else ("weight_scale",)
        self.input_scale = self._ones((1,), layer) if static else None
        self.gated_scale: torch.Tensor | None = None
        self.follows_norm = False
        self._input_scales: dict[int, float] = {}  # By each shard's first output.

        self.backend = "reference"
        self.counters: torch.Tensor | None = None
        if layer.device.type == "cuda":
            from sglang_accel_plugins.ops import w8a8

            self.backend = "triton"
            self.counters = w8a8.new_tile_counters(layer.device)
            self.scratch_bytes = 2 * codes.numel() if self.algorithm == BLOCKS else 0
        held = (codes, self.weight.scales, self.input_scale, self.counters)
        self.stored_bytes = sum(tensor.nbytes for tensor in held if tensor is not None)

    @staticmethod
    def _ones(shape: tuple[int, ...], layer: LinearLayer) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.float32, device=layer.device)

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        self.weight.codes[first_output : first_output + len(weight)] = weight
        if self.counters is not None:
            self.counters.zero_()  # Weights are loaded again after their memory was released.

    def load_scale(self, matrix: StoredMatrix, name: str, scale: torch.Tensor) -> None:
        if name == "input_scale" and self.input_scale is not None:
            # ModelOpt gives fused shards equal ones. Otherwise the largest clips none of them.
            value, renewed = (
                float(tensors.checked(f"{matrix.name}.{name}", scale, ())),
                matrix.outputs,
            )
            known = {
                first: old for first, old in self._input_scales.items() if first not in renewed
            }
            self._input_scales = known = known | {int(renewed[0]): value}
            self.input_scale.fill_(max(known.values()))
            differ = len(set(known.values())) > 1
            self.note = "the largest of its shards' input scales" if differ else None
            return
        blocks = {STATIC: matrix.shape, PER_TOKEN: (1, matrix.shape[1])}
        block = blocks.get(str(self.algorithm), (self._block, self._block))
        weight = self.weight
        tensors.place(matrix, scale, block, weight.scales, (weight.row_group, weight.column_group))

    def fill_at_random(self) -> None:
        """With the values that the host gives its own FP8 layers, so that timings compare."""
        codes = self.weight.codes
        generator = torch.Generator(codes.device).manual_seed(0)
        for part in torch.split(codes, 4096):
            values = torch.empty_like(part, dtype=torch.float16)
            part.copy_(values.uniform_(-1e-3, 1e-3, generator=generator))

    def static_fp8(self) -> StaticFp8 | None:
        if self.input_scale is None:
            return None
        weight = self.weight
        return StaticFp8(weight.codes, weight.scales.view(-1), self.input_scale, self.gated_scale)

    def fuse_norm(self) -> Norm | None:
        self.follows_norm = self.input_scale is not None
        return self.norm if self.follows_norm else None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        if isinstance(following, Fp8Linear) and self.weight.scales.numel() == 2:
            self.gated_scale = following.input_scale
        return self.gated_scale is not None

    def norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        assert self.input_scale is not None
        run = reference.norm if self.counters is None else torch.ops.sglang_accel.fp8_norm
        rest = None if residual is None else as_rows(residual)
        results = run(as_rows(x), rest, weight, epsilon, self.input_scale)
        return results[0].view(x.shape), None if residual is None else results[1].view(x.shape)

    def apply_shards(
        self, x: torch.Tensor, bias: torch.Tensor | None
    ) -> Sequence[torch.Tensor] | None:
        # A choice by row count would make torch.compile trace once for each side of it.
        if torch.compiler.is_compiling() or self.input_scale is None or x.dim() != 2:
            return None
        if self.counters is None:
            return torch.split(self.apply(x, bias), list(self.shards), dim=1)
        from sglang_accel_plugins.ops.w8a8 import shards_of

        return shards_of(Gemm(x, self.input_scale, self.weight, bias, self.dtype), self.shards)

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows, scale, per_token = as_rows(x), self.input_scale, self.algorithm == PER_TOKEN
        if self.counters is not None:
            rest = (bias, self.dtype, self.gated_scale, self.counters)
            out = torch.ops.sglang_accel.w8a8_gemm(rows, scale, per_token, *self.weight, *rest)
        else:
            if per_token:
                rows, scale = reference.quantize_rows(rows)
            elif scale is not None and rows.dtype != FP8:
                rows = reference.quantize(rows, scale)
            call = Gemm(rows, scale, self.weight, bias, self.dtype, self.gated_scale)
            out = reference.gemm(call)
        return out.view(*x.shape[:-1], out.shape[-1])  # type: ignore[no-any-return]
