"""Which of a checkpoint's tensors a value came from, after a model's loader has worked on it.

Loaders rename, split, join and permute weights. A quantized weight's scales have to follow.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.layer_types import EncodedWeight

Replay = Callable[[Mapping[str, torch.Tensor]], torch.Tensor]


class Stored(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    encoded: EncodedWeight | None


@dataclass(frozen=True)
class Origin:
    stored: Mapping[str, Stored]
    """The checkpoint's tensors, by name."""
    replay: Replay | None = None
    """For 8-bit codes: applies the loader's operators to substitutes for those tensors."""
    is_untouched: bool = False

    def __str__(self) -> str:
        return " and ".join(self.stored)

    @property
    def is_encoded(self) -> bool:
        return all(stored.encoded is not None for stored in self.stored.values())

    def rows(self) -> Iterator[tuple[str, torch.Tensor]]:
        """For each stored matrix, the row of it that each row of the value is, or -1."""
        heights = {name: stored.shape[0] for name, stored in self.stored.items()}
        firsts = dict(zip(heights, itertools.accumulate(heights.values(), initial=0), strict=False))
        rows = (
            torch.arange(sum(heights.values()), device="cpu")
            if self.is_untouched
            else self._replayed(firsts)
        )
        for name, first in firsts.items():
            yield name, (rows - first).where((rows >= first) & (rows < first + heights[name]), -1)

    def _replayed(self, firsts: Mapping[str, int]) -> torch.Tensor:
        rows, columns = {}, {}
        for name, (shape, *_) in self.stored.items():
            row, column = torch.meshgrid(
                *(torch.arange(size, dtype=torch.int32, device="cpu") for size in shape),
                indexing="ij",
            )
            rows[name], columns[name] = (row + firsts[name]).contiguous(), column.contiguous()
        if self.replay:
            row, column = self.replay(rows), self.replay(columns)
            if (row == row[:, :1]).all() and all(
                torch.equal(column, own[:1].expand(len(column), -1)) for own in columns.values()
            ):
                return row[:, 0].long()
        raise AccelError(
            f"SGLang's loader for this model does more to {self} than reorder its rows, so its "
            "scales cannot follow."
        )


def mark(name: str, tensor: torch.Tensor) -> None:
    """For a tensor as the checkpoint has it, or one that `encoded.carry` has made."""
    stored = {name: Stored(tensor.shape, tensor.dtype, vars(tensor).get("encoded"))}
    vars(tensor)["_origin"] = Origin(stored, lambda values: values[name], is_untouched=True)


def origin_of(value: object) -> Origin | None:
    return vars(value).get("_origin") if isinstance(value, torch.Tensor) else None


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Of an operator's arguments or results. With `tree_leaves`, loading takes twice as long."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def joined(tensors: Iterable[torch.Tensor]) -> Origin | None:
    """The origin of whatever is computed from these."""
    origins = filter(None, map(origin_of, tensors))
    stored = {name: kind for origin in origins for name, kind in origin.stored.items()}
    return Origin(stored) if stored else None


def follow(operator: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Pass the arguments' origins on to an operator's results."""
    if origin := joined(tensors_in(args)):
        for index, output in enumerate(tensors_in([result])):
            if not any(output is given for given in args):
                replay = _replay(operator, args, kwargs, index) if output.itemsize == 1 else None
                vars(output)["_origin"] = Origin(origin.stored, replay) if replay else origin


def _replay(operator: Any, args: Any, kwargs: Any, index: int) -> Replay | None:
    if not all(origin.replay for origin in filter(None, map(origin_of, tensors_in(args)))):
        return None
    # Only the origins are kept, so that no intermediate tensor stays in memory.
    steps = _mapped(args, lambda value: origin_of(value) or value)
    if operator in (torch.ops.aten.view.dtype, torch.ops.aten._to_copy.default):
        unmoved: Replay | None = steps[0].replay
        return unmoved

    def replay(values: Mapping[str, torch.Tensor]) -> torch.Tensor:
        given = _mapped(
            steps, lambda step: step.replay(values) if hasattr(step, "replay") else step
        )
        return tensors_in([operator(*given, **kwargs)])[index]

    return replay


def _mapped(values: Iterable[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [_mapped(v, change) if isinstance(v, list | tuple) else change(v) for v in values]
