"""A linear layer with one packed copy of its weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from sglang_accel_plugins.kernels.layout import as_rows, round_up
from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.w8a8.reference import rms_norm
from sglang_accel_plugins.kernels.wna16 import reference
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight, pad_last
from sglang_accel_plugins.layer_types import LinearImplementation, LinearLayer, Norm
from sglang_accel_plugins.quant import prefill


class PackedLinear(LinearImplementation):
    """A subclass's `load` calls `store_packed`. A `group` of None is a whole row."""

    def __init__(
        self,
        layer: LinearLayer,
        bits: int,
        group: int | None,
        packing: int = 32,
        kind: str = "plain",
        fp8_prefill: bool = False,
    ) -> None:
        depth = round_up(layer.inputs, reference.k_multiple(bits))
        width = round_up(layer.outputs, reference.N_MULTIPLE)
        fitting = depth if group is None else math.gcd(group, depth)
        words = torch.zeros(
            (depth * bits // packing, width),
            dtype=reference.WORD_TYPES[packing],
            device=layer.device,
        )
        affine = torch.zeros((depth // fitting, width, 2), dtype=layer.dtype, device=layer.device)
        in_fp8 = fp8_prefill and bits <= prefill.MAX_BITS
        scales = torch.ones(width, dtype=torch.float32, device=layer.device) if in_fp8 else None
        self.weight = PackedWeight(words, affine, bits, kind, fp8_scales=scales)
        self.stored_bytes = words.nbytes + affine.nbytes + (0 if scales is None else scales.nbytes)
        self.bytes_in_dtype = affine.nbytes
        self._layer, self.follows_norm = layer, False

        changes = []
        if (width, depth) != (layer.outputs, layer.inputs):
            changes.append(f"{layer.outputs}x{layer.inputs} padded to {width}x{depth}")
        if group not in (None, fitting):
            changes.append(f"group {fitting}, since {group} does not divide {depth}")
        self.note = " and ".join(changes) or None

        self.backend = "reference"
        self._counters: torch.Tensor | None = None
        if layer.device.type == "cuda":
            from sglang_accel_plugins.ops import wna16 as product

            self.backend = "triton"
            self.scratch_bytes = product.scratch_bytes(self.weight)
            self._counters = product.new_tile_counters(layer.device)

    def store_packed(self, first_output: int, codes: torch.Tensor, affine: torch.Tensor) -> None:
        """Take [outputs, depth] codes, and their [outputs, groups, 2] scales and offsets."""
        weight = self.weight
        columns = torch.arange(first_output, first_output + len(codes), device=weight.words.device)
        if weight.gated:
            columns = columns % weight.result_n * 2 + columns // weight.result_n
        weight.words[:, columns] = reference.pack(codes, weight.bits, weight.packing).to(
            weight.words
        )
        weight.affine[:, columns] = affine.transpose(0, 1).to(weight.affine)
        # Weights are loaded again after their memory was released, which loses the rest too.
        if weight.fp8_scales is not None:
            weight.fp8_scales[columns] = reference.fit_fp8_scales(weight, columns)
        if self._counters is not None:
            self._counters.zero_()

    def fuse_norm(self) -> Norm | None:
        self.follows_norm = self._layer.inputs == self.weight.k
        return self._norm if self.follows_norm else None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        weight = self.weight
        if not (
            isinstance(following, PackedLinear)
            and self._layer.outputs == 2 * following.weight.k
            and (weight.fp8_scales is None) == (following.weight.fp8_scales is None)
        ):
            return False
        for tensor, axis in ((weight.words, 1), (weight.affine, 1), (weight.fp8_scales, 0)):
            if tensor is not None:
                tensor.copy_(_in_turn(tensor, axis))
        self.weight = replace(weight, gated=True)
        return True

    def _norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        given = (as_rows(x), None if residual is None else as_rows(residual), weight, epsilon)
        if self._counters is None:
            results = [result.to(x.dtype) for result in rms_norm(*given)]
        else:
            results = torch.ops.sglang_accel.packed_norm(*given, self.weight.fp8_scales is not None)
        return results[0].view(x.shape), None if residual is None else results[1].view(x.shape)

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = self.weight
        rows = pad_last(as_rows(x), weight.k)
        if bias is not None:
            bias = _in_turn(bias, 0) if weight.gated else pad_last(bias, weight.n)
        if self._counters is None:
            out = _reference(rows, weight, bias)
        else:
            parts = (weight.words, weight.affine, weight.bits, weight.kind, weight.gated)
            rest = (weight.fp8_scales, bias, self._counters)
            out = torch.ops.sglang_accel.wna16_gemm(rows, *parts, *rest)
        if weight.n != self._layer.outputs:
            out = out[:, : self._layer.outputs].contiguous()
        return out.view(*x.shape[:-1], out.shape[1])


def summarize(linears: Sequence[PackedLinear]) -> dict[str, int]:
    """Keys for the report."""
    return {
        "fp8_prefill": sum(linear.weight.fp8_scales is not None for linear in linears),
        "fused_norms": sum(linear.follows_norm for linear in linears),
        "fused_activations": sum(linear.weight.gated for linear in linears),
    }


def _in_turn(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """From all gates and then all ups, to each gate and its up."""
    return torch.stack(tensor.chunk(2, axis), axis + 1).flatten(axis, axis + 1)


def _reference(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.fp8_scales is not None and len(x) > prefill.MAX_16_BIT_TOKENS:
        return reference.reference_gemm(fp8_tokens.rounded(x), weight, bias).to(x.dtype)
    return reference.reference_gemm(x, replace(weight, fp8_scales=None), bias)
