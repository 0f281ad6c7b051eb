"""Weight updates at run time: an update that a plugin cannot take leaves the old weights whole.

The host writes each tensor as it comes, and each rank by itself. So an update is first rehearsed
with `Inert` tensors, and goes ahead only if that works on every rank.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.inert import Inert
from sglang_accel_plugins.host.loading import Load
from sglang_accel_plugins.host.stored_model import Tensors

Answer = tuple[bool, str]
# Packed weights of other formats. A model's loader skips the names that it does not know.
_PACKED = re.compile(r"\.(_weight_qdata|qweight|weight_packed)$")
_from_disk: ContextVar[Any] = ContextVar("from_disk", default=None)


class _Refused(BaseException):
    """Not an `Exception`: on those the host reloads, or reports the weights as half written."""


def install() -> None:
    seams.UPDATE_FROM_DISK.wrap(_update_from_disk)
    seams.READ_WEIGHTS.wrap(_read_weights)
    seams.UPDATE_FROM_TENSORS.wrap(_update_from_tensors)
    seams.UPDATE_FROM_GROUP.wrap(_update_from_tensors)


def _has_plugin_weights(updater: Any) -> bool:
    load = Load.finished
    return bool(load and load.activation.linears and not updater.get_model_runner().is_draft_worker)


def _update_from_disk(
    original: Callable[..., Answer], updater: Any, *arguments: Any, **keywords: Any
) -> Answer:
    # With a filter, the host is moving experts, perhaps on some ranks alone.
    if not _has_plugin_weights(updater) or "weight_name_filter" in keywords:
        return original(updater, *arguments, **keywords)
    path = updater.model_config.model_path
    _from_disk.set(updater.get_model())
    try:
        return original(updater, *arguments, **keywords)
    except _Refused as refusal:
        updater.model_config.model_path = path
        return _answer(str(refusal))
    finally:
        _from_disk.set(None)


def _read_weights(original: Callable[..., Tensors], *arguments: Any, **keywords: Any) -> Tensors:
    tensors = original(*arguments, **keywords)
    if (model := _from_disk.get()) is None:
        return tensors
    _from_disk.set(None)
    _rehearse(model, model.load_weights, tensors)
    return original(*arguments, **keywords)


def _update_from_tensors(
    original: Callable[..., Answer], updater: Any, named_tensors: Any, **keywords: Any
) -> Answer:
    if not _has_plugin_weights(updater):
        return original(updater, named_tensors, **keywords)
    model = updater.get_model()
    if keywords.get("load_format") == "direct":
        empty = {name for name, weight in model.named_parameters() if not weight.numel()}
        if ours := sorted(empty & {name for name, _ in named_tensors}):
            return _answer(f"The load format 'direct' cannot convert {ours[0]}. Drop the format.")

    def load_weights(load: Callable[[Tensors], Any], tensors: Tensors) -> Any:
        _rehearse(model, load, tensors := list(tensors))
        return load(tensors)

    try:
        with _replaced(model, "load_weights", functools.partial(load_weights, model.load_weights)):
            return original(updater, named_tensors, **keywords)
    except _Refused as refusal:
        return _answer(str(refusal))


def _answer(cause: str) -> Answer:
    if seams.PARALLEL.get()().pp_size > 1:
        raise AccelError(
            f"A pipeline stage refused an update: {cause} The other stages may have taken it, so "
            "the engine stops."
        )
    return False, f"{cause} The update was refused, and the weights are as they were."


def _rehearse(model: torch.nn.Module, load: Callable[[Tensors], Any], tensors: Tensors) -> None:
    cause = None
    try:
        with _shielded(model):
            load(_inert(model, tensors))
    except Exception as error:
        cause = (
            str(error) if isinstance(error, AccelError) else f"It does not fit: {explain(error)}."
        )
    group = seams.PARALLEL.get()().tp_group
    causes: list[str | None] = [None] * group.world_size
    torch.distributed.all_gather_object(causes, cause, group=group.cpu_group)
    if first := next(filter(None, causes), None):
        raise _Refused(first)


def _inert(model: torch.nn.Module, tensors: Tensors) -> Iterable[tuple[str, torch.Tensor]]:
    own = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    for name, tensor in tensors:
        if (packed := _PACKED.search(name)) and packed[1] not in own:
            raise AccelError(f"{name} is in a quantized format that this engine was not built for.")
        yield name, Inert(tensor)


@contextlib.contextmanager
def _shielded(model: torch.nn.Module) -> Iterator[None]:
    """Guard what `Inert` cannot: loaders read a single number out, and rearrange experts."""
    numbers = [(weight, weight.clone()) for weight in model.parameters() if weight.numel() == 1]
    experts = [module for module in model.modules() if isinstance(module, seams.EXPERTS.get())]
    with contextlib.ExitStack() as stack:
        for weight in (weight for module in experts for weight in module.parameters()):
            if "weight_loader" in vars(weight):
                stack.enter_context(_replaced(weight, "weight_loader", lambda *_, **__: None))
        for weight, value in numbers:
            stack.callback(weight.data.copy_, value)
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
