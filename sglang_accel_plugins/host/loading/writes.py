"""See what a model's loader writes to SGLang's own tensors. In a trial, also keep it from writing.

Each model has a loader of its own, and few say what they loaded. All of them end in torch's
operators, so those are watched.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import linear
from sglang_accel_plugins.host.loading import origins
from sglang_accel_plugins.utils.finite import check_finite

aten = torch.ops.aten
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)
# Where SGLang 1.0.1 keeps one half of a fused weight until a later call brings the other.
_HALVES = "_pending_weight_halves"


class Writes:
    def __init__(self, model: torch.nn.Module, trial: bool) -> None:
        self._model, self._trial = model, trial
        self._buffers = {_storage(tensor): name for name, tensor in model.named_buffers()}
        self._names = self._buffers | {_storage(w): name for name, w in model.named_parameters()}
        self._emptied = {_storage(weight): name for name, weight in linear.emptied_weights(model)}
        self._spans: dict[StorageWeakRef, set[tuple[int, int]]] = defaultdict(set)
        self._replaced: set[int] = set()
        self.destinations: dict[str, str] = {}
        """For each of the checkpoint's tensors that was written: the model's name for it."""
        self.joined: dict[str, origins.Origin] = {}
        """The model's FP8 matrices that the loader has put together from several."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A dispatch mode holds for one thread, and some loaders hand their work to a pool."""

        def watched(work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            _push_mode(_Mode(self._run))  # `with` would also set flags that all threads share.
            try:
                return work(*arguments, **keywords)
            finally:
                _pop_mode()

        def submit(pool: ThreadPoolExecutor, /, *arguments: Any, **keywords: Any) -> Future[Any]:
            return unwatched(pool, watched, *arguments, **keywords)

        unwatched = ThreadPoolExecutor.submit
        with contextlib.ExitStack() as stack:
            if self._trial:
                stack.enter_context(_restored(self._model))
            with seams.replaced(ThreadPoolExecutor, "submit", submit), _Mode(self._run):
                yield
            for name, weight in self._model.named_parameters():
                if _storage(weight) not in self._names:  # The loader has put another in its place.
                    self._replaced.add(id(weight))
                    check_finite(name, weight.data, None)

    def has_reached(self, tensor: torch.Tensor) -> bool:
        return bool(self.reached(tensor, [0, tensor.numel()]))

    def reached(self, tensor: torch.Tensor, edges: list[int]) -> torch.Tensor:
        """For each range between neighbouring `edges`, whether any of its elements was written."""
        if id(tensor) in self._replaced:
            return torch.ones(len(edges) - 1, dtype=torch.bool)
        spans = torch.tensor([*self._spans.get(_storage(tensor), ())], dtype=torch.long).view(-1, 2)
        bounds = (torch.tensor(edges)[:, None] + tensor.storage_offset()) * tensor.itemsize
        return ((spans[:, 0] < bounds[1:]) & (spans[:, 1] > bounds[:-1])).any(1)

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.overloadpacket is aten._foreach_copy_:
            for pair in zip(args[0], args[1], strict=True):
                self._run(aten.copy_.default, pair, {})
            return None
        if not operator.is_view:
            self._refuse_emptied(origins.tensors_in(args))
        target = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
        if isinstance(target, torch.Tensor) and _storage(target) in self._names:
            return self._write(operator, args, kwargs, target)
        result = operator(*args, **kwargs)
        origins.follow(operator, args, kwargs, result)
        return result

    def _refuse_emptied(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if not tensor.numel() and (name := self._emptied.get(_storage(tensor))):
                raise AccelError(
                    f"SGLang's code for this model works on {name} itself, so no plugin "
                    "can hold that layer."
                )

    def _write(self, operator: Any, args: Any, kwargs: Any, target: torch.Tensor) -> torch.Tensor:
        storage, origin = _storage(target), origins.joined(origins.tensors_in(args))
        name, overwrites = self._names[storage], operator.overloadpacket in _OVERWRITING
        if origin:
            _refuse_codes(name, target, origin)
            self.destinations |= dict.fromkeys(origin.stored, name)
            if len(origin.stored) > 1 and target.dim() == 2 and target.itemsize == 1:
                self.joined[name] = origins.origin_of(args[-1]) or origin
        if self._trial:  # Without values, this only checks the sizes.
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, _without_values, (args, kwargs))
            operator(*meta_args, **meta_kwargs)
        else:
            operator(*args, **kwargs)
        if overwrites and args[1:]:
            values = torch.as_tensor(args[1]).to(target.dtype) if self._trial else target
            if storage in self._buffers:  # Bounds and masks may be infinite.
                values = values.float().clamp(-1, 1)
            check_finite(name, values, origin)
        if (overwrites or origin) and target.numel():
            self._spans[storage].add(_span(target))
        return target


class _Mode(TorchDispatchMode):
    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


@contextlib.contextmanager
def _restored(model: torch.nn.Module) -> Iterator[None]:
    """Undo what a loader does without an operator, such as `weight.data = tensor`."""
    owned = [(module._parameters, dict(module._parameters)) for module in model.modules()]
    weights = [(weight, weight.data) for weight in model.parameters()]
    halves = [(vars(module), vars(module).get(_HALVES)) for module in model.modules()]
    for attributes, pending in halves:
        if pending is not None:
            attributes[_HALVES] = copy.deepcopy(pending)
    try:
        yield
    finally:
        for parameters, before in owned:
            parameters.update(before)
        for weight, values in weights:
            weight.data = values
        for attributes, pending in halves:
            if attributes.pop(_HALVES, None) is not None and pending is not None:
                attributes[_HALVES] = pending


def _refuse_codes(name: str, target: torch.Tensor, origin: origins.Origin) -> None:
    """The loader would cast quantized values, and drop their scale."""
    (_, dtype, _), *others = origin.stored.values()
    is_codes = dtype.itemsize == 1 and dtype != torch.bool and not others
    if is_codes and target.is_floating_point() and target.itemsize > 1:
        raise AccelError(
            f"The checkpoint holds {origin} as {dtype}, so it is already quantized, but the "
            f"model's {name} is 16-bit. Check whether a config excludes it by mistake."
        )


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _span(view: torch.Tensor) -> tuple[int, int]:
    """From its first byte in the storage to the end of its last."""
    first = int(view.storage_offset())
    last = first + sum(
        (size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)
    )
    return first * view.itemsize, (last + 1) * view.itemsize


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
