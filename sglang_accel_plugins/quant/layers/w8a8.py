"""A layer with FP8 or int8 codes as they are, for 8-bit activations or block scales."""

import math
from collections.abc import Iterable, Sequence

import torch

from sglang_accel_plugins import AccelError, LinearImplementation, LinearLayer, Norm, StaticFp8
from sglang_accel_plugins.kernels.layout import as_rows
from sglang_accel_plugins.kernels.norm_act.reference import FP8, quantize_per_token, quantize_static
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm, gemm
from sglang_accel_plugins.quant.algorithms import smoothing
from sglang_accel_plugins.quant.layers.base import NOT_REACHED, QuantizedLinear
from sglang_accel_plugins.quant.matrix import CODE_TYPES, QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme


class W8a8Linear(QuantizedLinear):
    def __init__(self, layer: LinearLayer, scheme: Scheme) -> None:
        super().__init__(layer, scheme)
        n, self.k, self.mixes_rows = layer.outputs, layer.inputs, scheme.per_tensor
        # The largest blocks that no shard's or rank's edge cuts through.
        rows = math.gcd(*layer.shards, scheme.block_rows or n)
        self.group = math.gcd(self.k, scheme.group, 128) if scheme.group else self.k
        codes = torch.zeros((n, self.k), dtype=CODE_TYPES[scheme.codes], device=layer.device)
        scales = codes.new_ones((n // rows, self.k // self.group), dtype=torch.float32)
        self.weight = ByteWeight(codes, scales, rows, self.group)
        self.stored_bytes = codes.nbytes + scales.nbytes
        if scheme.activations == "static":
            self.input_scale = scales.new_ones(1)
            self.stored_bytes += self.input_scale.nbytes
        elif scheme.activations == "16-bit" and self.on_gpu:
            self.scratch_bytes = 2 * codes.numel()
        self.gated_scale: torch.Tensor | None = None
        self._input_scales: dict[int, float] = {}  # By the first output of each stored matrix.
        self.smoothing: torch.Tensor | None = None
        """What each input is multiplied by, and its weights divided by."""
        if scheme.smooths:
            self._fitted_smoothing = torch.ones(self.k, dtype=torch.float32, device="cpu")
            self.smoothing = scales.new_ones(self.k)
            self.stored_bytes += self.smoothing.nbytes

    def measure(self, x: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
        return smoothing.measure(as_rows(x), self.weight.codes, earlier)

    def calibrate(self, statistics: torch.Tensor | None) -> None:
        if statistics is None:
            raise AccelError(
                f"{self.scheme} needs calibration, which failed as logged above. Use int8wo."
            )
        if statistics.any():
            self._fitted_smoothing = smoothing.factors(statistics).to(self.layer.dtype)
        else:
            self.add_note(NOT_REACHED)

    def _quantize(self, weight: torch.Tensor) -> Iterable[QuantizedMatrix]:
        from sglang_accel_plugins.quant.algorithms.on_load import quantize_in_slabs

        if self.smoothing is not None:  # Releasing the weights' memory loses it too.
            weight = weight / self.smoothing.copy_(self._fitted_smoothing).to(weight.dtype)
        return quantize_in_slabs(weight, self.scheme, self.k, self.group)

    def _write(self, first_output: int, matrix: QuantizedMatrix) -> None:
        weight, stop = self.weight, first_output + len(matrix.codes)
        blocks = torch.arange(first_output, stop, device=matrix.scales.device) // weight.row_group
        scales = weight.scales.clone()
        scales[blocks] = matrix.scales
        if first_output % weight.row_group:  # Its first block began in another matrix.
            scales[blocks[0]] = weight.scales[blocks[0]]
        if not torch.equal(scales[blocks], matrix.scales):
            raise AccelError(f"This model's loader cuts {self.layer.name} across blocks of scales.")
        weight.codes[first_output:stop], weight.scales[:] = matrix.codes, scales
        if self.input_scale is not None and matrix.input_scale is not None:
            # ModelOpt gives fused shards equal ones. Otherwise the largest clips none of them.
            known = {at: s for at, s in self._input_scales.items() if not first_output <= at < stop}
            self._input_scales = known = known | {first_output: matrix.input_scale}
            differ = len(set(known.values())) > 1
            self.note = "the largest of its shards' input scales" if differ else None
        if self.input_scale is not None:
            self.input_scale.fill_(max(self._input_scales.values(), default=1))

    def static_fp8(self) -> StaticFp8 | None:
        if self.input_scale is None:
            return None
        weight = self.weight
        return StaticFp8(weight.codes, weight.scales.view(-1), self.input_scale, self.gated_scale)

    def fuse_norm(self) -> Norm | None:
        self.has_norm = self.input_scale is not None
        return self.norm if self.has_norm else None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        fits = self.input_scale is not None and self.weight.scales.numel() == 2
        if fits and isinstance(following, W8a8Linear):
            self.gated_scale = following.input_scale
        self.has_gate = self.gated_scale is not None
        return self.has_gate

    def apply_shards(
        self, x: torch.Tensor, bias: torch.Tensor | None
    ) -> Sequence[torch.Tensor] | None:
        # A choice by token count would make torch.compile trace once for each side of it.
        if torch.compiler.is_compiling() or self.input_scale is None or x.dim() != 2:
            return None
        if not self.on_gpu:
            return torch.split(self.apply(x, bias), list(self.layer.shards), dim=1)
        from sglang_accel_plugins.ops.w8a8 import by_shard

        call = Gemm(x, self.input_scale, self.weight, bias, self.layer.dtype)
        return by_shard(call, self.layer.shards)

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows, rest = as_rows(x), (bias, self.layer.dtype, self.gated_scale)
        out: torch.Tensor
        if self.on_gpu:
            given = (rows, self.scheme.activations, self.input_scale, self.smoothing)
            out = torch.ops.sglang_accel.w8a8_gemm(*given, *self.weight, *rest, self.counters)
        else:
            codes, scale = self.reference_activations(rows)
            out = gemm(Gemm(codes, scale, self.weight, *rest))
        return out.view(*x.shape[:-1], out.shape[1])

    def reference_activations(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The `x` and `x_scale` of a `Gemm`, from plain PyTorch or torchao."""
        if self.input_scale is not None:
            return x if x.dtype == FP8 else quantize_static(x, self.input_scale), self.input_scale
        if self.scheme.activations == "16-bit" or not len(x):
            return x, None
        if self.scheme.activations == "per_token":
            return quantize_per_token(x)
        from sglang_accel_plugins.quant.algorithms.on_load import quantize

        smoothed = x if self.smoothing is None else (x * self.smoothing).to(x.dtype)
        quantized = quantize(smoothed, self.scheme)
        return quantized.codes, quantized.scales.contiguous()
