"""A linear layer with one packed copy of its weights."""

import math

import torch

from sglang_accel_plugins.kernels import packed
from sglang_accel_plugins.kernels.packed import PackedWeight, pad_last
from sglang_accel_plugins.layer_types import LinearImplementation, LinearLayer


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class PackedLinear(LinearImplementation):
    """A subclass's `load` fills `weight`. A `group` of None is a whole row."""

    def __init__(
        self,
        layer: LinearLayer,
        bits: int,
        group: int | None,
        packing: int = 32,
        kind: str = "plain",
    ) -> None:
        depth = _round_up(layer.inputs, packed.depth_multiple(bits))
        width = _round_up(layer.outputs, packed.WIDTH_MULTIPLE)
        fitting = depth if group is None else math.gcd(group, depth)
        words = torch.zeros(
            (depth * bits // packing, width), dtype=packed.WORD_TYPES[packing], device=layer.device
        )
        affine = torch.zeros((depth // fitting, width, 2), dtype=layer.dtype, device=layer.device)
        self.weight = PackedWeight(words, affine, bits, kind)
        self.stored_bytes = words.nbytes + affine.nbytes
        self._outputs = layer.outputs

        changes = []
        if (width, depth) != (layer.outputs, layer.inputs):
            changes.append(f"{layer.outputs}x{layer.inputs} padded to {width}x{depth}")
        if group not in (None, fitting):
            changes.append(f"group {fitting}, since {group} does not divide {depth}")
        self.note = " and ".join(changes) or None

        self.backend = "reference"
        self._arrivals: torch.Tensor | None = None
        if layer.device.type == "cuda":
            from sglang_accel_plugins.products import packed as product

            self.backend = "triton"
            self.scratch_bytes = product.scratch_bytes(self.weight)
            self._arrivals = product.new_arrivals(layer.device)

    def reset_arrivals(self) -> None:
        """For `load`, since weights are loaded again after their memory was released."""
        if self._arrivals is not None:
            self._arrivals.zero_()

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = self.weight
        rows = pad_last(x.flatten(0, -2) if x.dim() > 1 else x[None], weight.depth)
        bias = None if bias is None else pad_last(bias, weight.width)
        if self._arrivals is None:
            out = packed.reference_product(rows, weight, bias)
        else:
            out = torch.ops.sglang_accel.packed_product(
                rows, weight.words, weight.affine, weight.bits, weight.kind, bias, self._arrivals
            )
        if weight.width != self._outputs:
            out = out[:, : self._outputs].contiguous()
        return out.view(*x.shape[:-1], self._outputs)
