"""A layer of experts with a checkpoint's codes as they are, in any format."""

import math
from collections.abc import Collection
from dataclasses import replace

from sglang_accel_plugins import AccelError, EncodedWeight, ExpertsLayer, StoredMatrix
from sglang_accel_plugins.quant.formats.base import SavedWeight
from sglang_accel_plugins.quant.layers import act_order
from sglang_accel_plugins.quant.layers.experts import Wna16Experts
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme


def widest(schemes: Collection[Scheme]) -> Scheme | None:
    """One that holds the codes of all exactly, if there is one. A layer's experts share a GEMM."""
    if len(schemes) == 1:
        return next(iter(schemes))
    if not all(own.zero_points for own in schemes):
        return None
    group = math.gcd(*(own.group or 0 for own in schemes)) or None
    moved = any(own.act_order for own in schemes)
    return Scheme.wna16(max(own.bits for own in schemes), group, moved)


class CheckpointExperts(Wna16Experts):
    def __init__(self, layer: ExpertsLayer, scheme: Scheme, fp8_prefill: bool = False) -> None:
        saved = [each for each in layer.stored or () if isinstance(each, SavedWeight)]
        gate_up, down = (
            act_order.room(
                (each.g_idx for each in saved if each.shape[axis] == layer.hidden),
                inputs,
                scheme.group,
            )
            for axis, inputs in ((1, layer.hidden), (0, layer.intermediate))
        )
        super().__init__(replace(layer, stored=()), scheme, fp8_prefill, (gate_up, down))
        self._asked = scheme, None
        self._unusual = {own.name: _kind(own) for own in saved if _kind(own) != self._asked}
        self._orders: dict[int, bytes | None] = {}
        """The `act_order.identity` of each expert's gate and up."""
        if any(own.scheme != scheme for own in saved):
            self.add_note(f"experts in several schemes, all held as {scheme}")

    def load_encoded(
        self, expert: int, projection: str, matrix: StoredMatrix, weight: EncodedWeight
    ) -> None:
        assert isinstance(weight, SavedWeight)
        whole, own, device = self._unpack(weight), self._weight(projection), self.layer.device
        if own.order is None:
            cut = whole.cut(matrix.rows, matrix.first_column, own.k, own.group, device)
        else:
            order = act_order.identity(weight.g_idx)
            if projection != "down" and self._orders.setdefault(expert, order) != order:
                raise AccelError(f"{weight.name} has another act-order than the matrix beside it.")
            inputs, room = self.layer.shape(projection)[1], act_order.Room(own.k, own.group)
            cut = act_order.cut(whole, matrix.rows, matrix.first_column, inputs, room)
        self._store([expert], projection, matrix.outputs.to(device), cut.checked(matrix.name))

    def check_update(self, weight: EncodedWeight | None) -> None:
        if isinstance(weight, SavedWeight):
            self._unpack(weight).checked(weight.name)
        else:
            super().check_update(weight)

    def _unpack(self, weight: SavedWeight) -> QuantizedMatrix:
        scheme, order = self._unusual.get(weight.name, self._asked)
        if weight.scheme != scheme:
            raise AccelError(
                f"{weight.name} cannot be updated in {weight.scheme}: an update cannot change a "
                f"layer's scheme, which is {scheme}."
            )
        if act_order.identity(weight.g_idx) != order:
            raise AccelError(f"An update cannot change the act-order of {weight.name}.")
        return weight.unpack(self.layer.device)


def _kind(weight: SavedWeight) -> tuple[Scheme, bytes | None]:
    return weight.scheme, act_order.identity(weight.g_idx)
