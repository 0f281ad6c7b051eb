"""A linear layer with a torchao checkpoint's values as they are."""

import itertools
from dataclasses import replace

import torch

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    EncodedWeight,
    LinearImplementation,
    LinearLayer,
    Norm,
    StoredLinear,
    StoredMatrix,
)
from sglang_accel_plugins.quant.formats.torchao import config
from sglang_accel_plugins.quant.formats.torchao.tensors import SavedWeight
from sglang_accel_plugins.quant.layers.base import TorchaoLinear, new_linear
from sglang_accel_plugins.quant.scheme import Scheme

Run = tuple[int, int, Scheme]  # The start and the stop of some outputs.


class SavedLinear(StoredLinear):
    """Fused shards may differ in their schemes. Neighbours that do not are one product."""

    def __init__(
        self, layer: LinearLayer, checkpoint: Checkpoint, fp8_prefill: bool = False
    ) -> None:
        self._layer, self._checkpoint, self._fp8_prefill = layer, checkpoint, fp8_prefill
        self.parts: dict[int, TorchaoLinear] = {}
        """By their first outputs."""
        self._waiting: list[tuple[StoredMatrix, SavedWeight]] = []

    def load_encoded(self, matrix: StoredMatrix, weight: EncodedWeight) -> None:
        assert isinstance(weight, SavedWeight)
        self._waiting.append((matrix, weight))

    def complete(self) -> None:
        waiting, self._waiting = self._waiting, []
        runs = {(*run, weight.scheme) for matrix, weight in waiting for run in matrix.runs()}
        self._add_parts([run for run in runs if self._part_at(run[0]) is None])
        for matrix, weight in waiting:
            self._store(matrix, weight)

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        start = self._part_at(first_output)
        assert start is not None
        while len(weight):  # Fused in the update, and perhaps not here.
            part = self.parts[start]
            rows = start + part.outputs - first_output
            part.load(first_output - start, weight[:rows])
            weight, first_output = weight[rows:], (start := start + part.outputs)

    def fill_at_random(self) -> None:
        layer = self._layer
        edges = itertools.pairwise(itertools.accumulate(layer.shards, initial=0))
        schemes = [config.scheme_for(self._checkpoint, name) for name in layer.shard_names]
        self._add_parts([(*e, s) for e, s in zip(edges, schemes, strict=True) if s is not None])
        generator = torch.Generator(layer.device).manual_seed(0)
        for part in self.parts.values():
            weight = torch.empty(part.outputs, layer.inputs, dtype=layer.dtype, device=layer.device)
            part.load(0, weight.uniform_(-1e-3, 1e-3, generator=generator))

    @property
    def _whole(self) -> TorchaoLinear | None:
        """The part that has all outputs, if one does."""
        part = self.parts.get(0)
        return part if part is not None and part.outputs == self._layer.outputs else None

    def fuse_norm(self) -> Norm | None:
        return self._whole.fuse_norm() if self._whole else None

    def fuse_gate(self, following: LinearImplementation) -> bool:
        after = following._whole if isinstance(following, SavedLinear) else None
        return bool(self._whole and after and self._whole.fuse_gate(after))

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if (whole := self._whole) is not None:
            return whole.apply(x, bias)
        out = x.new_zeros((*x.shape[:-1], self._layer.outputs))
        for start, part in self.parts.items():
            out[..., start : start + part.outputs] = part.apply(x, None)
        return out if bias is None else out + bias

    def _part_at(self, output: int) -> int | None:
        """The key of the part that holds an output."""
        return next((s for s, part in self.parts.items() if 0 <= output - s < part.outputs), None)

    def _add_parts(self, runs: list[Run]) -> None:
        joined: list[Run] = []
        for start, stop, scheme in sorted(runs, key=lambda run: run[:2]):
            if joined and joined[-1][1:] == (start, scheme):
                start = joined.pop()[0]
            joined.append((start, stop, scheme))
        for start, stop, scheme in joined:
            part = self.parts[start] = new_linear(
                replace(self._layer, shards=(stop - start,)), scheme, self._fp8_prefill
            )
            self.backend, self.note = part.backend, part.note or self.note
            self.mixes_rows |= part.mixes_rows
            self.stored_bytes += part.stored_bytes
            self.bytes_in_dtype += part.bytes_in_dtype
            self.scratch_bytes = max(self.scratch_bytes, part.scratch_bytes)
        if len({part.scheme for part in self.parts.values()}) > 1:
            self.note = "shards in different schemes"

    def _store(self, matrix: StoredMatrix, weight: SavedWeight) -> None:
        whole = weight.unpack(self._layer.device)
        for start, stop in matrix.runs():
            key = self._part_at(start)
            assert key is not None
            part = self.parts[key]
            if weight.scheme != part.scheme or stop > key + part.outputs:
                raise AccelError(
                    f"{weight.name} cannot be updated in {weight.scheme}: an update cannot change "
                    f"a layer's scheme, which is {part.scheme}."
                )
            if part.scheme.group and matrix.first_column % part.group:
                raise AccelError(
                    f"This tensor-parallel size cuts {weight.name} at column "
                    f"{matrix.first_column}, inside a group of {part.group}. Use fewer ranks."
                )
            rows = matrix.rows[(matrix.outputs >= start) & (matrix.outputs < stop)]
            own = whole.part(rows, matrix.first_column, part.depth, part.group)
            part.store(start - key, own)
