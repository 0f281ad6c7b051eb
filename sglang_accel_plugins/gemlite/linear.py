"""A linear layer with one packed copy of its weights."""

import math

import torch

from sglang_accel_plugins import LinearImplementation, LinearLayer
from sglang_accel_plugins.gemlite.quantize import quantize_into
from sglang_accel_plugins.gemlite.scheme import Scheme
from sglang_accel_plugins.kernels import packed
from sglang_accel_plugins.kernels.packed import PackedWeight, pad_last


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class PackedLinear(LinearImplementation):
    def __init__(self, layer: LinearLayer, scheme: Scheme) -> None:
        depth = _round_up(layer.inputs, packed.depth_multiple(scheme.bits))
        width = _round_up(layer.outputs, packed.WIDTH_MULTIPLE)
        group = depth if scheme.group is None else math.gcd(scheme.group, depth)
        words = torch.zeros(
            (depth * scheme.bits // scheme.packing, width),
            dtype=packed.WORD_TYPES[scheme.packing],
            device=layer.device,
        )
        affine = torch.zeros((depth // group, width, 2), dtype=layer.dtype, device=layer.device)
        self.weight = PackedWeight(words, affine, scheme.bits)
        self.stored_bytes = words.nbytes + affine.nbytes
        self._outputs = layer.outputs

        changes = []
        if (width, depth) != (layer.outputs, layer.inputs):
            changes.append(f"{layer.outputs}x{layer.inputs} padded to {width}x{depth}")
        if scheme.group not in (None, group):
            changes.append(f"group {group}, since {scheme.group} does not divide {depth}")
        self.note = " and ".join(changes) or None

        self.backend = "reference"
        self._arrivals: torch.Tensor | None = None
        if layer.device.type == "cuda":
            from sglang_accel_plugins.gemlite import product

            self.backend = "triton"
            self.scratch_bytes = product.scratch_bytes(self.weight)
            self._arrivals = product.new_arrivals(layer.device)

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        quantize_into(self.weight, first_output, weight)
        if self._arrivals is not None:
            self._arrivals.zero_()  # Weights are loaded again after their memory was released.

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = self.weight
        rows = pad_last(x.flatten(0, -2) if x.dim() > 1 else x[None], weight.depth)
        bias = None if bias is None else pad_last(bias, weight.width)
        if self._arrivals is None:
            out = packed.reference_product(rows, weight, bias)
        else:
            out = torch.ops.sglang_accel.packed_product(
                rows, weight.words, weight.affine, weight.bits, bias, self._arrivals
            )
        if weight.width != self._outputs:
            out = out[:, : self._outputs].contiguous()
        return out.view(*x.shape[:-1], self._outputs)
