"""A linear layer with a checkpoint's codes as they are, in any format."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from sglang_accel_plugins import (
    AccelError,
    EncodedWeight,
    LinearImplementation,
    LinearLayer,
    Norm,
    StaticFp8,
    StoredLinear,
    StoredMatrix,
)
from sglang_accel_plugins.quant.formats.base import SavedWeight
from sglang_accel_plugins.quant.layers import act_order
from sglang_accel_plugins.quant.layers.base import QuantizedLinear
from sglang_accel_plugins.quant.layers.select import new_linear
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from sglang_accel_plugins.quant.scheme import Scheme


class CheckpointLinear(StoredLinear):
    """Fused shards may differ in their scheme or act-order. Neighbours that agree share a GEMM."""

    def __init__(
        self,
        layer: LinearLayer,
        scheme_for: Callable[[str], Scheme | None],
        fp8_prefill: bool = False,
    ) -> None:
        """`scheme_for` gives a shard's scheme by its name, as far as the config tells."""
        self._layer, self._scheme_for, self._fp8_prefill = layer, scheme_for, fp8_prefill
        self._shards = list(itertools.pairwise(itertools.accumulate(layer.shards, initial=0)))
        self.parts: dict[int, QuantizedLinear] = {}
        """By their first outputs."""
        self._whole: QuantizedLinear | None = None
        """The part that has all outputs, if one does."""
        self._specs: list[tuple[int, tuple[int, ...], Scheme, act_order.Room | None]] = []
        self._orders: dict[int, bytes | None] = {}
        """The `act_order.identity` of each part."""
        self._is_loaded = False
        self._waiting: list[tuple[int, torch.Tensor, int, SavedWeight]] = []
        """For each run of outputs: its start, and its rows and first column in a weight."""
        # Allocate now, since --enable-memory-saver misses what a loader's threads allocate.
        with contextlib.suppress(AccelError):  # Real weights do not depend on the config.
            self._make_parts([(scheme_for(name), None) for name in layer.shard_names])

    def load_encoded(self, matrix: StoredMatrix, weight: EncodedWeight) -> None:
        assert isinstance(weight, SavedWeight)
        runs = matrix.runs()
        pieces = torch.split(matrix.rows, [stop - start for start, stop in runs]) if runs else ()
        for (start, _), rows in zip(runs, pieces, strict=True):
            self._waiting.append((start, rows, matrix.first_column, weight))

    def complete(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not self._is_loaded:
            self._is_loaded = True
            spans = [(at, at + len(rows), (w.scheme, w.g_idx)) for at, rows, _, w in waiting]
            self._make_parts(
                [
                    next((own for at, end, own in spans if at < stop and start < end), (None, None))
                    for start, stop in self._shards
                ]
            )
        for weight, runs in itertools.groupby(waiting, lambda run: run[3]):
            self._store(weight, [run[:3] for run in runs])
        notes = [part.note for part in self.parts.values() if part.note]
        if len({part.scheme for part in self.parts.values()}) > 1:
            notes.append("shards in different schemes")
        elif len(set(self._orders.values())) > 1:
            notes.append("shards in different act-orders")
        self.note = notes[-1] if notes else None

    def fill_at_random(self) -> None:
        self._make_parts([(self._scheme_for(name), None) for name in self._layer.shard_names])
        for part in self.parts.values():
            part.fill_at_random()
        self._is_loaded = True
        self.complete()

    def _make_parts(self, kinds: Sequence[tuple[Scheme | None, torch.Tensor | None]]) -> None:
        """`kinds` has each shard's scheme, or None where it is not quantized, and its `g_idx`."""
        shards = [(*edges, *kind) for edges, kind in zip(self._shards, kinds, strict=True)]
        filled = [shard for shard in shards if shard[0] < shard[1]]
        specs, self._orders = [], {}
        for (scheme, order), alike in itertools.groupby(
            filled, lambda shard: (shard[2], act_order.identity(shard[3]))
        ):
            starts, stops, _, g_idxs = zip(*alike, strict=True)
            if scheme is not None:
                sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
                room = act_order.room(g_idxs[:1], self._layer.inputs, scheme.group)
                specs.append((starts[0], sizes, scheme, room))
                self._orders[starts[0]] = order
        if specs == self._specs:
            return
        self._specs, self.parts, self._whole = specs, {}, None
        for start, sizes, scheme, room in specs:
            own = replace(self._layer, shards=sizes)
            part = self.parts[start] = new_linear(own, scheme, self._fp8_prefill, room=room)
            self.backend = part.backend
            self._whole = part if own.outputs == self._layer.outputs else None
        parts = self.parts.values()
        self.mixes_rows = any(part.mixes_rows for part in parts)
        self.stored_bytes = sum(part.stored_bytes for part in parts)
        self.bytes_in_dtype = sum(part.bytes_in_dtype for part in parts)
        self.scratch_bytes = max((part.scratch_bytes for part in parts), default=0)

    def _part_at(self, output: int) -> tuple[QuantizedLinear, int]:
        """The part that holds an output, and the output's place in it."""
        start = max(start for start in self.parts if start <= output)
        return self.parts[start], output - start

    def _store(self, weight: SavedWeight, runs: Sequence[tuple[int, torch.Tensor, int]]) -> None:
        whole = weight.unpack(device := self._layer.device)
        for start, rows, first_column in runs:
            part, at = self._part_at(start)
            if weight.scheme != part.scheme or at + len(rows) > part.layer.outputs:
                raise AccelError(
                    f"{weight.name} cannot be updated in {weight.scheme}: an update cannot change "
                    f"a layer's scheme, which is {part.scheme}."
                )
            if act_order.identity(weight.g_idx) != self._orders[start - at]:
                raise AccelError(f"An update cannot change the act-order of {weight.name}.")
            if part.scheme.act_order:
                room = act_order.Room(part.weight.k, part.group)
                own = act_order.cut(whole, rows, first_column, self._layer.inputs, room)
            elif whole.scales.shape[1] > 1 and first_column % part.group:
                raise AccelError(
                    f"This tensor-parallel size cuts {weight.name} at column {first_column}, "
                    f"inside a group of {part.group}. Use fewer ranks."
                )
            else:
                own = whole.cut(rows, first_column, part.k, part.group, device)
            part.store(at, own.checked(weight.name))

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        part, at = self._part_at(first_output)
        part.load(at, weight)

    def fuse_norm(self) -> Norm | None:
        return self._whole.fuse_norm() if self._whole else None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        after = following._whole if isinstance(following, CheckpointLinear) else None
        return bool(self._whole and after and self._whole.fuse_gate(after))

    def static_fp8(self) -> StaticFp8 | None:
        return self._whole.static_fp8() if isinstance(self._whole, W8a8Linear) else None

    def apply_shards(
        self, x: torch.Tensor, bias: torch.Tensor | None
    ) -> Sequence[torch.Tensor] | None:
        return self._whole.apply_shards(x, bias) if isinstance(self._whole, W8a8Linear) else None

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._whole is not None:
            return self._whole.apply(x, bias)
        out = x.new_zeros((*x.shape[:-1], self._layer.outputs), dtype=self._layer.dtype)
        for start, part in self.parts.items():
            out[..., start : start + part.layer.outputs] = part.apply(x, None)
        return out if bias is None else out + bias
