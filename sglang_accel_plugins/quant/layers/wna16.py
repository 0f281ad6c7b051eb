"""A layer with packed weights, and 16-bit activations but for FP8 prefill."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from sglang_accel_plugins import LinearImplementation, LinearLayer, Norm
from sglang_accel_plugins.kernels.layout import as_rows, pad_last, round_up
from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.wna16 import reference
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.quant import prefill
from sglang_accel_plugins.quant.algorithms import weighted_fit
from sglang_accel_plugins.quant.layers import packing
from sglang_accel_plugins.quant.layers.act_order import PADDED, Room
from sglang_accel_plugins.quant.layers.base import NOT_REACHED, QuantizedLinear
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme


class Wna16Linear(QuantizedLinear):
    def __init__(
        self,
        layer: LinearLayer,
        scheme: Scheme,
        fp8_prefill: bool = False,
        room: Room | None = None,
    ) -> None:
        super().__init__(layer, scheme)
        self.fp8_prefill = fp8_prefill and scheme.bits <= prefill.MAX_BITS
        k = self.k = round_up(layer.inputs, reference.K_MULTIPLE)
        n = round_up(layer.outputs, reference.N_MULTIPLE)
        self.weight = packing.new_weight(
            (n, k), scheme, self.fp8_prefill, layer.dtype, layer.device, room
        )
        self.group, self.bytes_in_dtype = self.weight.group, self.weight.affine.nbytes
        self.stored_bytes = sum(tensor.nbytes for tensor in self.weight.tensors)
        if self.on_gpu:
            from sglang_accel_plugins.kernels.wna16.dequantize import scratch_bytes

            self.scratch_bytes = scratch_bytes(self.weight)

        if (n, k) != (layer.outputs, layer.inputs):
            self.add_note(f"{layer.outputs}x{layer.inputs} padded to {n}x{k}")
        if self.weight.k > k:
            self.add_note(PADDED)
        elif scheme.group not in (None, self.group):
            self.add_note(f"group {self.group}, since {scheme.group} does not divide {k}")
        self._statistics: torch.Tensor | None = None

    def measure(self, x: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
        rows = as_rows(x)
        values = fp8_tokens.values(rows) if rows.dtype == fp8_tokens.CARRIER else rows
        return weighted_fit.measure(values) + (0 if earlier is None else earlier)

    def calibrate(self, statistics: torch.Tensor | None) -> None:
        self.awaits_statistics = False
        if statistics is not None and statistics.any():
            self._statistics = statistics
        elif statistics is not None:
            self.add_note(NOT_REACHED)

    def _quantize(self, weight: torch.Tensor) -> Iterable[QuantizedMatrix]:
        from sglang_accel_plugins.quant.algorithms import on_load

        given = (weight, self.scheme, self.k, self.group)
        if self.awaits_statistics:
            return on_load.round_in_slabs(*given)
        return on_load.quantize_in_slabs(*given, self._statistics)

    def _write(self, first_output: int, matrix: QuantizedMatrix) -> None:
        weight = self.weight
        columns = first_output + torch.arange(len(matrix.codes), device=weight.words.device)
        if weight.gated:
            columns = columns % weight.result_n * 2 + columns // weight.result_n
        packing.write(weight, (columns,), matrix, self.layer.name)

    def fuse_norm(self) -> Norm | None:
        self.has_norm = self.layer.inputs == self.k
        return self.norm if self.has_norm else None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        weight = self.weight
        self.has_gate = (
            isinstance(following, Wna16Linear)
            and self.layer.outputs == 2 * following.k
            and self.fp8_prefill == following.fp8_prefill
        )
        if self.has_gate:
            for tensor, axis in ((weight.words, 1), (weight.affine, 1), (weight.fp8_scales, 0)):
                if tensor is not None:
                    tensor.copy_(_interleaved(tensor, axis))
            self.weight = replace(weight, gated=True)
        return self.has_gate

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight, rows = self.weight, pad_last(as_rows(x), self.k)
        if bias is not None:
            bias = _interleaved(bias, 0) if weight.gated else pad_last(bias, weight.n)
        out: torch.Tensor
        if self.on_gpu:
            parts = (weight.words, weight.affine, weight.bits, weight.kind, weight.gated)
            rest = (self.fp8_prefill, weight.fp8_scales, weight.order, bias, self.counters)
            out = torch.ops.sglang_accel.wna16_gemm(rows, *parts, *rest)
        elif self.fp8_prefill and len(rows) > MAX_16_BIT_TOKENS:
            rows = reference.in_order(fp8_tokens.rounded(rows), weight)
            out = reference.reference_gemm(rows, weight, bias).to(x.dtype)
        else:
            rows = reference.in_order(rows, weight)
            out = reference.reference_gemm(rows, replace(weight, activations="16-bit"), bias)
        if weight.n != self.layer.outputs:
            out = out[:, : self.layer.outputs].contiguous()
        return out.view(*x.shape[:-1], out.shape[1])


def _interleaved(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """From all gates and then all ups, to each gate and its up."""
    return torch.stack(tensor.chunk(2, axis), axis + 1).flatten(axis, axis + 1)
