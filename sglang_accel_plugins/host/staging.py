"""Pass weights from the host's loader to a plugin one shard at a time.

The loader knows how to cut a checkpoint's tensor for this rank, and where it goes in a fused
layer. So it writes into a blank 16-bit matrix as usual, which lives only until the shards that
it filled have gone to the plugin. The whole model never exists in 16 bits.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.inert import Inert
from sglang_accel_plugins.layer_types import LinearImplementation, LinearLayer

_BLANK = -1  # All bits set: a NaN in every float type.
_INTEGERS = {2: torch.int16, 4: torch.int32}
ONE_AT_A_TIME = threading.RLock()  # Some models load from many threads.


def load_into(
    target: torch.Tensor, weight: Any, loader: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Have one of the host's loaders write to `target`, which it takes for `weight`'s values."""
    nothing, weight.data = weight.data, target
    try:
        return loader(weight, *arguments, **keywords)
    finally:
        weight.data = nothing


class Staging:
    """Becomes the `weight_loader` of a layer's empty `weight`."""

    def __init__(
        self,
        name: str,
        weight: Any,
        layer: LinearLayer,
        implementation: LinearImplementation,
        on_loaded: Callable[[], object],
    ) -> None:
        self._name, self._layer, self._implementation = name, layer, implementation
        self._on_loaded = on_loaded
        self._shards = list(itertools.pairwise(itertools.accumulate(layer.shards, initial=0)))
        self._missing = set(self._shards)
        self._partial: torch.Tensor | None = None
        self._host_loader, weight.weight_loader = weight.weight_loader, self._load

    def fill_at_random(self) -> None:
        """What `--load-format dummy` does to the host's own layers."""
        generator = torch.Generator(self._layer.device).manual_seed(0)
        matrix = self._blank().uniform_(-1e-3, 1e-3, generator=generator)
        self._pass_on(matrix)

    def fill_with_zeros(self, first_output: int) -> None:
        """For the last shards of a layer, where a checkpoint may leave them out."""
        matrix = self._blank()
        matrix[first_output:] = 0
        self._pass_on(matrix)

    def check_loaded(self) -> None:
        if self._missing:
            start, stop = min(self._missing)
            raise AccelError(
                f"The checkpoint gave no complete weight for {self._name} "
                f"(outputs {start} to {stop - 1}). Check that it is whole and fits the model."
            )

    def _load(self, weight: Any, loaded: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not loaded.is_floating_point() or loaded.element_size() < 2:
            raise AccelError(
                f"The checkpoint holds {self._name} as {loaded.dtype}, so it is already "
                "quantized. Use the 16-bit checkpoint."
            )
        with ONE_AT_A_TIME:
            if isinstance(loaded, Inert):
                trial = self._blank().zero_()
                load_into(trial, weight, self._host_loader, loaded.actual, *arguments, **keywords)
                return self._check_finite(trial)
            matrix = self._blank() if self._partial is None else self._partial
            result = load_into(matrix, weight, self._host_loader, loaded, *arguments, **keywords)
            self._pass_on(matrix)
        return result

    def _check_finite(self, values: torch.Tensor) -> None:
        if not values.isfinite().all():
            raise AccelError(f"{self._name} holds NaN or infinite values as {values.dtype}.")

    def _blank(self) -> torch.Tensor:
        layer = self._layer
        integers = _INTEGERS[layer.dtype.itemsize]
        blank = torch.full(
            (layer.outputs, layer.inputs), _BLANK, dtype=integers, device=layer.device
        )
        return blank.view(layer.dtype)

    def _pass_on(self, matrix: torch.Tensor) -> None:
        self._partial = None
        for start, stop in self._shards:
            shard = matrix[start:stop]
            bits = shard.view(_INTEGERS[shard.element_size()])
            blanks = bits == _BLANK
            if blanks.all() and shard.numel():
                continue
            if blanks.any():
                self._partial = matrix  # The rest of this shard comes in a later call.
                continue
            self._check_finite(shard)
            self._implementation.load(start, shard)
            bits.fill_(_BLANK)
            if self._missing == {(start, stop)}:
                self._on_loaded()
            self._missing.discard((start, stop))
