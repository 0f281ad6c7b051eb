"""Linear layers with one quantized copy of their weights."""

from abc import abstractmethod

import torch

from sglang_accel_plugins import AccelError, LinearImplementation, LinearLayer
from sglang_accel_plugins.kernels.layout import as_rows, padded_slabs
from sglang_accel_plugins.kernels.w8a8 import reference
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm
from sglang_accel_plugins.kernels.wna16 import reference as packed
from sglang_accel_plugins.quant.layers.wna16 import PackedLinear
from sglang_accel_plugins.quant.matrix import CODE_TYPES, Quantized, quantize
from sglang_accel_plugins.quant.scheme import Scheme

NARROWEST = 32
_QUANTIZING_SLAB = 1 << 26  # HQQ needs about 20 bytes for each weight that it is given.
_PACKING_SLAB = 1 << 24


class TorchaoLinear(LinearImplementation):
    scheme: Scheme
    outputs: int
    depth: int
    """The inputs, with padding."""
    group: int

    @abstractmethod
    def store(self, first_output: int, quantized: Quantized) -> None:
        """Take some rows, at this layer's `depth` and `group`."""

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        rows = len(weight) if self.scheme.per_tensor else max(1, _QUANTIZING_SLAB // self.depth)
        for slab in padded_slabs(weight, self.depth, rows):
            self.store(first_output, quantize(slab, self.scheme, self.group))
            first_output += len(slab)


class WeightOnlyLinear(PackedLinear, TorchaoLinear):
    def __init__(self, layer: LinearLayer, scheme: Scheme, fp8_prefill: bool) -> None:
        kind = "fp8" if scheme.values == "fp8" else "centered"
        super().__init__(layer, scheme.bits, scheme.group, kind=kind, fp8_prefill=fp8_prefill)
        self.scheme, self.outputs, self._name = scheme, layer.outputs, layer.name
        self.depth, self.group = self.weight.k, self.weight.group

    def store(self, first_output: int, quantized: Quantized) -> None:
        weight, (codes, scale, zero) = self.weight, quantized
        middle = 1 << weight.bits - 1
        if weight.kind == "fp8":
            middle, scale = 0, scale * packed.FP8_UNIT
        affine = torch.stack([scale, torch.zeros_like(scale) if zero is None else zero], dim=-1)
        if not (affine := affine.to(weight.affine.dtype)).isfinite().all():
            raise AccelError(
                f"{self._name} has scales beyond {affine.dtype}. Use --dtype bfloat16."
            )
        rows = max(1, _PACKING_SLAB // self.depth)
        for start in range(0, len(codes), rows):
            slab = codes[start : start + rows].view(torch.uint8) + middle  # The sum wraps around.
            self.store_packed(first_output + start, slab, affine[start : start + rows])


class DynamicLinear(TorchaoLinear):
    """It quantizes its input too."""

    def __init__(self, layer: LinearLayer, scheme: Scheme) -> None:
        self.scheme, self.dtype, self.mixes_rows = scheme, layer.dtype, scheme.per_tensor
        self.outputs, self.depth, self.group = layer.outputs, layer.inputs, layer.inputs
        size = (layer.outputs, layer.inputs)
        codes = torch.zeros(size, dtype=CODE_TYPES[scheme.values], device=layer.device)
        scales = torch.zeros((layer.outputs, 1), dtype=torch.float32, device=layer.device)
        self.weight = ByteWeight(codes, scales, 1, layer.inputs)
        self.stored_bytes = codes.nbytes + scales.nbytes

        self.backend = "reference"
        self._counters: torch.Tensor | None = None
        if layer.device.type == "cuda":
            from sglang_accel_plugins.torchao import operators

            self.backend = "triton"
            self._counters = operators.new_tile_counters(layer.device)

    def store(self, first_output: int, quantized: Quantized) -> None:
        rows = slice(first_output, first_output + len(quantized.codes))
        self.weight.codes[rows], self.weight.scales[rows] = quantized.codes, quantized.scale
        if self._counters is not None:
            self._counters.zero_()  # Weights are loaded again after their memory was released.

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows, weight = as_rows(x), self.weight
        if self._counters is not None:
            out: torch.Tensor = torch.ops.sglang_accel.dynamic_product(
                rows, self.scheme.per_tensor, weight.codes, weight.scales, bias, self._counters
            )
        elif len(rows):
            codes, scale, _ = quantize(rows, self.scheme)
            out = reference.gemm(Gemm(codes, scale.contiguous(), weight, bias, x.dtype))
        else:
            out = rows.new_empty((0, self.outputs))
        return out.view(*x.shape[:-1], self.outputs)


def new_linear(layer: LinearLayer, scheme: Scheme, fp8_prefill: bool = False) -> TorchaoLinear:
    if scheme.rounds_input:
        return DynamicLinear(layer, scheme)
    return WeightOnlyLinear(layer, scheme, fp8_prefill)
