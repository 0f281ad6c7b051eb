"""Pass weights from the host's loader to a plugin one shard at a time.

The loader knows how to cut a checkpoint's tensor for this rank, and where it goes in a fused
layer. So it writes into a blank 16-bit matrix as usual, which lives only until the shards that
it filled have gone to the plugin. The whole model never exists in 16 bits.
"""

import bisect
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.loading.finite import check_finite
from sglang_accel_plugins.host.loading.origins import Origin, origin_of
from sglang_accel_plugins.layer_types import LinearImplementation, LinearLayer, shard_names

_BLANK = -1  # All bits set: a NaN in every float type.
_INTEGERS = {2: torch.int16, 4: torch.int32}
_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def receiving() -> Iterator[None]:
    """For a plugin's part of the loading: one thread at a time, and unseen by `Writes`."""
    with _ONE_AT_A_TIME, _disable_current_modes():
        yield


def no_weight(layer: str, shards: Sequence[int], output: int) -> AccelError:
    shard = bisect.bisect(list(itertools.accumulate(shards)), output)
    last, name = sum(shards[: shard + 1]) - 1, shard_names(layer, len(shards))[shard]
    return AccelError(
        f"The checkpoint gave no complete weight for {layer} (outputs {output} to {last}). "
        f"Check that it has {name}.weight, and fits the model."
    )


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
        edges = dict.fromkeys(
            itertools.accumulate(layer.shards, initial=0)
        )  # A shard may be empty.
        self._shards = list(itertools.pairwise(edges))
        self._missing, self._needed = set(self._shards), set(self._shards)
        self._partial: torch.Tensor | None = None
        self._is_trial = False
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
        self._needed &= self._missing

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        kept = self._missing, self._partial, False
        self._missing, self._partial, self._is_trial = set(self._needed), None, True
        try:
            yield
        finally:
            self._missing, self._partial, self._is_trial = kept

    def check_loaded(self) -> None:
        if self._missing:
            raise no_weight(self._name, self._layer.shards, min(self._missing)[0])

    def _load(self, weight: Any, loaded: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not loaded.is_floating_point() or loaded.element_size() < 2:
            raise AccelError(
                f"The checkpoint holds {self._name} as {loaded.dtype}, so it is already "
                "quantized. Use the 16-bit checkpoint."
            )
        with receiving():
            matrix = self._blank() if self._partial is None else self._partial
            result = load_into(matrix, weight, self._host_loader, loaded, *arguments, **keywords)
            if not self._pass_on(matrix, origin_of(loaded)):  # NaN can look like a blank.
                check_finite(self._name, loaded, origin_of(loaded))
        return result

    def _blank(self) -> torch.Tensor:
        layer = self._layer
        integers = _INTEGERS[layer.dtype.itemsize]
        blank = torch.full(
            (layer.outputs, layer.inputs), _BLANK, dtype=integers, device=layer.device
        )
        return blank.view(layer.dtype)

    def _pass_on(self, matrix: torch.Tensor, origin: Origin | None = None) -> bool:
        """Returns whether the matrix held some whole shards, and nothing else."""
        self._partial, passed = None, False
        for start, stop in self._shards:
            shard = matrix[start:stop]
            bits = shard.view(_INTEGERS[shard.element_size()])
            blanks = bits == _BLANK
            if blanks.all():
                continue
            if blanks.any():
                self._partial = matrix  # The rest of this shard comes in a later call.
                continue
            check_finite(self._name, shard, origin)
            if not self._is_trial:
                self._implementation.load(start, shard)
                if self._missing == {(start, stop)}:
                    self._on_loaded()
            bits.fill_(_BLANK)
            self._missing.discard((start, stop))
            passed = True
        return passed and self._partial is None
