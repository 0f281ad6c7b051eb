"""What all layers with one quantized copy of their weight share."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch

from sglang_accel_plugins import AccelError, LinearImplementation, LinearLayer
from sglang_accel_plugins.kernels.layout import as_rows, pad_last
from sglang_accel_plugins.kernels.norm_act import reference
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.layer_types import WeightsImplementation
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme
from sglang_accel_plugins.utils.dummy import randomize

NOT_REACHED = "no calibration, since text does not reach it"


def dummy_matrix(weight: torch.Tensor, scheme: Scheme, k: int, group: int) -> QuantizedMatrix:
    """From random values, in a scheme that only checkpoints have."""
    inputs, weight = weight.shape[1], pad_last(weight, k).float()
    ones = weight.new_ones((len(weight), k // group))
    if not scheme.zero_points:
        return QuantizedMatrix(weight.to(reference.FP8), ones, group)
    middle = 1 << scheme.bits - 1
    scale = weight.abs().max() / (middle - 1)
    codes, zeros = ((each + middle).round().byte() for each in (weight / scale, 0 * ones))
    order = torch.randperm(k, device=weight.device) % inputs
    return QuantizedMatrix(codes, ones * scale, group, zeros=zeros, order=order)


class QuantizedLayer(WeightsImplementation):
    """It calls our operators on a GPU, and their references elsewhere."""

    fp8_prefill = False
    awaits_statistics = False
    """Its weights then only have to last until the calibration text has run."""

    def set_up(self, scheme: Scheme, device: torch.device) -> None:
        self.scheme, self.on_gpu = scheme, device.type == "cuda"
        self.backend = "triton" if self.on_gpu else "reference"
        self.counters = new_tile_counters(device)
        if self.on_gpu:
            from sglang_accel_plugins.ops import experts, norm, w8a8, wna16  # noqa: F401 (registers them)

    def add_note(self, note: str) -> None:
        self.note = f"{self.note} and {note}" if self.note else note

    def check_can_quantize(self, name: str) -> None:
        if self.scheme.quantizer is None:
            raise AccelError(
                f"{name} cannot be updated from 16 bits: an update cannot change which layers are "
                f"in {self.scheme}."
            )


class QuantizedLinear(QuantizedLayer, LinearImplementation):
    weight: Any
    k: int
    """The inputs, with padding."""
    group: int
    input_scale: torch.Tensor | None = None
    """For static activations."""
    has_norm = has_gate = False
    """Whether it has taken over the norm before it, and the activation after it."""

    def __init__(self, layer: LinearLayer, scheme: Scheme) -> None:
        self.layer = layer
        self.set_up(scheme, layer.device)

    @abstractmethod
    def _quantize(self, weight: torch.Tensor) -> Iterable[QuantizedMatrix]: ...

    @abstractmethod
    def _write(self, first_output: int, matrix: QuantizedMatrix) -> None: ...

    def store(self, first_output: int, matrix: QuantizedMatrix) -> None:
        """Take some outputs, which have this layer's `k` and `group`."""
        self._write(first_output, matrix)
        # Releasing the weights' memory loses the counters too, and weights are then loaded again.
        self.counters.zero_()

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        self.check_can_quantize(self.layer.name)
        for slab in self._quantize(weight):
            self.store(first_output, slab)
            first_output += len(slab.codes)

    def fill_at_random(self) -> None:
        layer = self.layer
        weight = torch.empty(layer.outputs, layer.inputs, dtype=layer.dtype, device=layer.device)
        randomize(weight)
        if self.scheme.quantizer:
            self.load(0, weight)
        else:
            self.store(0, dummy_matrix(weight, self.scheme, self.k, self.group))

    def norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """What `fuse_norm` returns."""
        given = (as_rows(x), None if residual is None else as_rows(residual), weight, epsilon)
        if self.on_gpu:
            out, *total = torch.ops.sglang_accel.rms_norm(
                *given, self.fp8_prefill, self.input_scale
            )
        else:
            (out, *total), scale = reference.rms_norm(*given), self.input_scale
            out = out.to(x.dtype) if scale is None else reference.quantize_static(out, scale)
        return out.view(x.shape), total[0].view(x.shape) if total else None
