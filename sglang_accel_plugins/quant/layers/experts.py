"""A layer of experts with packed weights, and 16-bit activations but for FP8 prefill."""

from dataclasses import replace

import torch

from sglang_accel_plugins import (
    EncodedWeight,
    ExpertsImplementation,
    ExpertsLayer,
    Routed,
)
from sglang_accel_plugins.kernels.layout import pad_last, round_up
from sglang_accel_plugins.kernels.moe import reference
from sglang_accel_plugins.kernels.moe.reference import Projection
from sglang_accel_plugins.kernels.wna16.reference import K_MULTIPLE, PackedWeight
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.quant import prefill
from sglang_accel_plugins.quant.algorithms import expert_statistics
from sglang_accel_plugins.quant.layers import packing
from sglang_accel_plugins.quant.layers.act_order import PADDED, Room
from sglang_accel_plugins.quant.layers.base import NOT_REACHED, QuantizedLayer, dummy_matrix
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme


class Wna16Experts(QuantizedLayer, ExpertsImplementation):
    """The columns of gate and up alternate."""

    def __init__(
        self,
        layer: ExpertsLayer,
        scheme: Scheme,
        fp8_prefill: bool = False,
        rooms: tuple[Room | None, Room | None] = (None, None),
    ) -> None:
        super().__init__(layer)
        self.set_up(replace(scheme, activations="16-bit", packing=32), layer.device)
        self._halves = len(layer.projections) - 1
        self.fp8_prefill = fp8_prefill and scheme.bits <= prefill.MAX_BITS
        hidden, width = (round_up(size, K_MULTIPLE) for size in (layer.hidden, layer.intermediate))
        kind = (self.scheme, self.fp8_prefill, layer.dtype, layer.device)
        self.gate_up = packing.new_weight(
            (layer.experts, self._halves * width, hidden), *kind, rooms[0]
        )
        self.down = packing.new_weight((layer.experts, hidden, width), *kind, rooms[1])
        self.tensors = self.gate_up.tensors + self.down.tensors
        self.stored_bytes = sum(each.nbytes for each in self.tensors)
        self.bytes_in_dtype = self.gate_up.affine.nbytes + self.down.affine.nbytes
        self._statistics: torch.Tensor | None = None
        self._waiting: dict[str, dict[int, torch.Tensor]] = {own: {} for own in layer.projections}
        """Matrices to quantize together, by projection and expert."""

        if scheme.activations != "16-bit":
            self.add_note("16-bit inputs in the experts")
        if (hidden, width) != (layer.hidden, layer.intermediate):
            self.add_note(
                f"experts of {layer.intermediate}x{layer.hidden} padded to {width}x{hidden}"
            )
        if any(rooms):
            self.add_note(PADDED)
        elif scheme.group not in (None, group := min(self.gate_up.group, self.down.group)):
            self.add_note(
                f"group {group} in the experts, since {scheme.group} does not divide them"
            )

    def measure(self, routed: Routed, earlier: torch.Tensor | None) -> torch.Tensor:
        if not self.scheme.is_calibrated:
            return torch.empty(0)
        x, layer = pad_last(routed.x, self.gate_up.k), self.layer
        gate_up, _ = self.projections(routed, in_fp8=False)

        def intermediate(ids: torch.Tensor) -> torch.Tensor:
            if not self.on_gpu:
                return reference.project(x, ids, gate_up)
            from sglang_accel_plugins.ops import experts

            return experts.intermediate(x, ids, gate_up, self.counters)

        given = (x, routed.ids, routed.weights, layer.experts, layer.all_experts, intermediate)
        return expert_statistics.measure(*given) + (0 if earlier is None else earlier)

    def calibrate(self, statistics: torch.Tensor | None) -> None:
        self.awaits_statistics = False
        if statistics is not None and statistics.any():
            self._statistics = statistics
        elif statistics is not None and self.scheme.is_calibrated:
            self.add_note(NOT_REACHED)

    def load(self, expert: int, projection: str, weight: torch.Tensor) -> None:
        from sglang_accel_plugins.quant.algorithms import on_load

        self.check_can_quantize(self.layer.name)
        is_rough = self.awaits_statistics and self.scheme.is_calibrated
        if is_rough or self._statistics is not None:
            self._waiting[projection][expert] = weight.clone()
            if len(self._waiting[projection]) == on_load.how_many_together(weight):
                self._quantize_waiting(projection)
            return
        own, first = self._weight(projection), 0
        for slab in on_load.quantize_in_slabs(weight, self.scheme, own.k, own.group):
            outputs = torch.arange(first, first + len(slab.codes), device=weight.device)
            self._store([expert], projection, outputs, slab)
            first += len(outputs)

    def complete(self) -> None:
        for projection, waiting in self._waiting.items():
            if waiting:
                self._quantize_waiting(projection)

    def _quantize_waiting(self, projection: str) -> None:
        from sglang_accel_plugins.quant.algorithms import on_load

        waiting, self._waiting[projection] = self._waiting[projection], {}
        own, edge, statistics = self._weight(projection), self.gate_up.k, self._statistics
        if statistics is not None:
            inputs = slice(edge, None) if projection == "down" else slice(edge)
            statistics = statistics[list(waiting), :, inputs]
        made = on_load.quantize_together(
            list(waiting.values()), self.scheme, own.k, own.group, statistics
        )
        outputs = torch.arange(made.codes.shape[1], device=self.layer.device)
        self._store(list(waiting), projection, outputs, made)

    def check_update(self, weight: EncodedWeight | None) -> None:
        self.check_can_quantize(self.layer.name)

    def _weight(self, projection: str) -> PackedWeight:
        return self.down if projection == "down" else self.gate_up

    def _store(
        self, experts: list[int], projection: str, outputs: torch.Tensor, matrix: QuantizedMatrix
    ) -> None:
        layer, own, step, first = self.layer, self._weight(projection), 1, 0
        if projection != "down":
            step, first = self._halves, layer.projections.index(projection)
        place = (outputs.new_tensor(experts)[:, None], outputs * step + first)
        packing.write(own, place, matrix, layer.name)
        # Releasing the weights' memory loses the counters and the padding too.
        self.counters.zero_()
        if (used := layer.shape(projection)[0] * step) < own.n:
            own.affine[:, :, used:], own.words[..., used:] = 0, 0
            if own.fp8_scales is not None:
                own.fp8_scales[:, used:] = 1

    def fill_at_random(self) -> None:
        """All experts are alike, since quantizing each would take minutes."""
        for projection in self.layer.projections:
            weight, own = self.random_weight(projection), self._weight(projection)
            if self.scheme.quantizer:
                self.load(0, projection, weight)
            else:
                matrix = dummy_matrix(weight, self.scheme, own.k, own.group)
                self._store(
                    [0], projection, torch.arange(len(weight), device=weight.device), matrix
                )
        self.complete()
        for tensor in self.tensors:
            tensor[1:] = tensor[0]

    def projections(self, routed: Routed, in_fp8: bool) -> tuple[Projection, Projection]:
        layer, activations = self.layer, "fp8" if in_fp8 else "16-bit"
        gate_up, down = (
            replace(each, activations=activations) for each in (self.gate_up, self.down)
        )
        weights = routed.weights.float()
        early, late = (weights, None) if layer.weighs_early else (None, weights)
        return (
            Projection(gate_up, routed.gate_up_bias, early, 1.0, layer.activation),
            Projection(down, routed.down_bias, late, layer.scale),
        )

    def apply(self, routed: Routed) -> torch.Tensor:
        x, hidden = pad_last(routed.x, self.down.n), self.layer.hidden
        if self.on_gpu:
            from sglang_accel_plugins.ops import experts

            both = self.projections(routed, self.fp8_prefill)
            out = experts.call(x, routed.ids, *both, self.layer.all_experts, self.counters)
        else:
            both = self.projections(routed, self.fp8_prefill and len(x) > MAX_16_BIT_TOKENS)
            out = reference.experts(x, routed.ids, *both)
        return out if self.down.n == hidden else out[:, :hidden].contiguous()
