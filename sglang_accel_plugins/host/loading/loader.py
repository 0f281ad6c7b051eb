"""Pass one layer's weights from the host's loader to a plugin.

Only the host's loader knows how to cut a checkpoint's tensor for this rank, and where it goes in a
fused layer. So it still does the writing:

- A 16-bit tensor goes into a blank matrix, which lives only until its whole shards have gone to the
  plugin. The model never exists in 16 bits.
- For an encoded weight it writes indices, and where those land tells the plugin which rows and
  columns are its own.

The tensors decide what is quantized. A shard that a quantized checkpoint has in 16 bits stays so,
whether or not its config excludes it.
"""

import bisect
import contextlib
import copy
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host.loading.encoded import EncodedTensor, values
from sglang_accel_plugins.host.loading.origins import Origin, origin_of
from sglang_accel_plugins.layer_types import LinearLayer, StoredLinear, StoredMatrix
from sglang_accel_plugins.utils.dummy import randomize
from sglang_accel_plugins.utils.finite import check_finite

Write = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Has the host's loader write a source into a target, and returns the target."""
_BLANK = -1  # All bits set: a NaN in every float type.
_INTEGERS = {2: torch.int16, 4: torch.int32}
ONE_AT_A_TIME = threading.RLock()  # Some loaders use threads, and each call needs much memory.


def are_codes(tensor: torch.Tensor) -> bool:
    return tensor.itemsize < 2 or not tensor.is_floating_point()


def refuse_codes(tensor: torch.Tensor, name: object, cause: str) -> None:
    if are_codes(tensor):
        raise AccelError(f"The checkpoint holds {name} as {tensor.dtype}, {cause}.")


class WeightLoader:
    """Becomes the `weight_loader` of a layer's empty `weight`."""

    def __init__(
        self,
        weight: Any,
        layer: LinearLayer,
        implementation: Any,
        unquantized: dict[int, torch.Tensor],
        on_loaded: Callable[[], object] = lambda: None,
        ranks: int = 1,
    ) -> None:
        self._ranks = ranks
        self.layer, self._implementation, self._on_loaded = layer, implementation, on_loaded
        self._unquantized, self._is_stored = unquantized, isinstance(implementation, StoredLinear)
        self._edges = list(itertools.accumulate(layer.shards, initial=0))
        self._needed = layer.outputs
        self._missing = torch.ones(layer.outputs, dtype=torch.bool, device="cpu")
        self._partial: torch.Tensor | None = None
        self._is_trial = False
        self.is_serving = False
        """Once it is, what comes is an update."""
        self.got_codes = False
        self.arrived: dict[str, torch.dtype | None] = {}
        """The checkpoint's tensors in this load, each with its type on arrival. That is None where
        the model's loader has computed 16-bit values from several, and so may have applied a scale.
        """
        self.host_loader, weight.weight_loader = weight.weight_loader, self._load

    @contextlib.contextmanager
    def loading(self, trial: bool) -> Iterator[None]:
        """A trial checks what comes, keeps none of it, and counts afresh what is missing."""
        self.arrived, self._is_trial = {}, trial
        kept = self._missing, self._partial
        if trial:
            self._missing, self._partial = torch.ones_like(self._missing), None
        try:
            yield
        finally:
            if trial:
                self._missing, self._partial, self._is_trial = *kept, False

    def use_only(self, outputs: int) -> None:
        """For a layer whose last shards the model ignores, and a checkpoint may leave out."""
        if not self._is_stored:
            matrix = self._blank()
            matrix[outputs:] = 0
            self._take_shards(matrix, None)
        self._needed = outputs

    def fill_at_random(self) -> None:
        """What `--load-format dummy` does to the host's own layers."""
        if self._is_stored:
            self._implementation.fill_at_random()
            self.got_codes = self._implementation.stored_bytes > 0
        else:
            self._take_shards(randomize(self._blank()), None)

    def expect_again(self) -> None:
        self._missing.fill_(True)

    def check_loaded(self) -> None:
        if not self.is_whole():
            first = int(self._missing.nonzero()[0])
            shard = bisect.bisect(self._edges, first) - 1
            raise AccelError(
                f"The checkpoint gave no complete weight for {self.layer.name} (outputs {first} to "
                f"{self._edges[shard + 1] - 1}). Check that it has "
                f"{self.layer.shard_names[shard]}.weight, and fits the model."
            )

    def is_whole(self) -> bool:
        return not self._missing[: self._needed].any()

    def _load(self, weight: Any, loaded: torch.Tensor, *rest: Any, **keywords: Any) -> None:
        def write(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            nothing, weight.data = weight.data, target
            try:
                self.host_loader(weight, source, *rest, **keywords)
            finally:
                weight.data = nothing
            return target

        with ONE_AT_A_TIME, _disable_current_modes():  # `Writes` need not watch this.
            origin, was_whole = origin_of(loaded), self.is_whole()
            if not (origin and self._take_encoded(origin, loaded, write)):
                self._take_plain(origin, values(loaded, self.layer.device), write)
            names = list(origin.stored if origin else ())
            is_mixed = len(names) > 1 and not are_codes(loaded)
            self.arrived |= dict.fromkeys(names, None if is_mixed else loaded.dtype)
            if self._is_stored and not self._is_trial and (self.is_serving or self.is_whole()):
                self._implementation.complete()
            if self.is_whole() and not (was_whole or self._is_trial):
                self._on_loaded()

    def _take_plain(self, origin: Origin | None, loaded: torch.Tensor, write: Write) -> None:
        if not self._is_stored:
            cause = "so it is already quantized. Use the 16-bit checkpoint"
        elif origin and origin.is_encoded:
            cause = "but an update cannot change which layers are in FP8"
        else:
            cause = "which is not the format that its config names"
        refuse_codes(loaded, origin or self.layer.name, cause)
        matrix = write(loaded, self._blank() if self._partial is None else self._partial)
        if not self._take_shards(matrix, origin):  # NaN can look like a blank.
            check_finite(self.layer.name, loaded, origin)

    @contextlib.contextmanager
    def _target(self) -> Iterator[Any]:
        """The implementation to load into. A trial gets a copy, which then has to complete too."""
        target = copy.deepcopy(self._implementation) if self._is_trial else self._implementation
        yield target
        if self._is_trial:
            target.complete()

    def _take_encoded(self, origin: Origin, loaded: torch.Tensor, write: Write) -> bool:
        """Returns False if the tensor has been decoded, or has to be."""
        is_intact = are_codes(loaded) or isinstance(loaded, EncodedTensor)
        if not (self._is_stored and origin.is_encoded and is_intact):
            return False
        rows, first_column = self._locate(loaded, write)
        most = (self._ranks * int((rows >= -1).sum()), self._ranks * self.layer.inputs)
        if isinstance(loaded, EncodedTensor) and any(map(operator.gt, loaded.shape, most)):
            raise AccelError(  # The host would cut it to size.
                f"{origin} has the shape {tuple(loaded.shape)}, which is too large for the model."
            )
        outputs = (rows[: self._needed] >= 0).nonzero()[:, 0]
        if any(rows[start] >= 0 for start in self._unquantized):
            return False
        with self._target() as target:
            for name, stored_rows in origin.rows():  # The model's loader may have joined several.
                (n, k), _, weight = origin.stored[name]
                own = stored_rows[rows[outputs]]
                place = (outputs[own >= 0], own[own >= 0], first_column)
                matrix = StoredMatrix(name.removesuffix(".weight"), (n, k), *place)
                target.load_encoded(matrix, weight)
        self.got_codes |= len(outputs) > 0  # A rank may hold nothing but padding.
        self._missing &= rows == -2
        return True

    def _locate(self, loaded: torch.Tensor, write: Write) -> tuple[torch.Tensor, int]:
        """The row of `loaded` that each output gets, and the column that the first input gets.

        A row is -1 where the host's loader pads with zeros, and -2 where it writes nothing.
        """

        def indices(count: int, room: int, axis: int) -> torch.Tensor:
            source = torch.arange(1, count + 1, device="cpu").unsqueeze(1 - axis)
            target = torch.full((room,), -1, device=self.layer.device).unsqueeze(1 - axis)
            return write(source, target).flatten().cpu() - 1

        (n, k), layer = loaded.shape, self.layer
        if k == layer.inputs:
            return indices(n, layer.outputs, 0), 0
        first_column = max(int(indices(k, layer.inputs, 1)[0]), 0)
        return torch.arange(layer.outputs, device="cpu"), first_column

    def _blank(self) -> torch.Tensor:
        layer, integers = self.layer, _INTEGERS[self.layer.dtype.itemsize]
        size = (layer.outputs, layer.inputs)
        return torch.full(size, _BLANK, dtype=integers, device=layer.device).view(layer.dtype)

    def _take_shards(self, matrix: torch.Tensor, origin: Origin | None) -> bool:
        """Returns whether the matrix held some whole shards, and nothing else."""
        self._partial, took = None, False
        for start, stop in itertools.pairwise(self._edges):
            shard = matrix[start:stop]
            bits = shard.view(_INTEGERS[shard.itemsize])
            blanks = bits == _BLANK
            if blanks.all():
                continue
            if blanks.any():
                self._partial = matrix  # The rest of this shard comes in a later call.
                continue
            check_finite(self.layer.name, shard, origin)
            if start < self._needed:
                self._take_shard(start, shard)
            bits.fill_(_BLANK)
            self._missing[start:stop], took = False, True
        return took and self._partial is None

    def _take_shard(self, start: int, shard: torch.Tensor) -> None:
        if self._is_stored and (start in self._unquantized or not self.is_serving):
            if start not in self._unquantized:
                self._unquantized[start] = torch.empty_like(shard)
            if not self._is_trial:
                self._unquantized[start].copy_(shard)
        elif self._is_stored or not self._is_trial:  # Only a `StoredLinear` may refuse an update.
            with self._target() as target:
                target.load(start, shard)
