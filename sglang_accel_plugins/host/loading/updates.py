"""Weight updates at run time: an update that is refused leaves the old weights whole.

The host writes each tensor as it comes, and each rank by itself. So an update is first tried
without writing, and goes ahead only if that works on every rank.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sglang_accel_plugins.checkpoint import ModelFiles
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.host import flags, seams
from sglang_accel_plugins.host.loading.load import Load
from sglang_accel_plugins.host.loading.model_weights import ModelWeights, Tensors

Answer = tuple[bool, str]
_from_disk: ContextVar[ModelWeights | None] = ContextVar("from_disk", default=None)


class _Refused(BaseException):
    """Not an `Exception`: on those the host reloads, or reports the weights as half written."""


def install() -> None:
    seams.UPDATE_FROM_DISK.wrap(_update_from_disk)
    seams.READ_WEIGHTS.wrap(_read_weights)
    seams.UPDATE_FROM_TENSORS.wrap(_update_from_tensors)
    seams.UPDATE_FROM_GROUP.wrap(_update_from_tensors)


def _plugin_weights(updater: Any) -> ModelWeights | None:
    load = None if updater.get_model_runner().is_draft_worker else Load.finished
    return load.weights if load else None


def _update_from_disk(
    original: Callable[..., Answer], updater: Any, *arguments: Any, **keywords: Any
) -> Answer:
    # With a filter, the host is moving experts, perhaps on some ranks alone.
    if not (weights := _plugin_weights(updater)) or "weight_name_filter" in keywords:
        return original(updater, *arguments, **keywords)
    path = updater.model_config.model_path
    _from_disk.set(weights)
    try:
        with seams.replaced(weights, "expects_whole", True):
            return original(updater, *arguments, **keywords)
    except _Refused as refusal:
        updater.model_config.model_path = path
        return _answer(str(refusal))
    finally:
        _from_disk.set(None)


def _read_weights(
    original: Callable[..., Tensors], loader: Any, source: Any, *rest: Any, **keywords: Any
) -> Tensors:
    tensors = original(loader, source, *rest, **keywords)
    if (weights := _from_disk.get()) is None:
        return tensors
    _from_disk.set(None)
    _agree(functools.partial(_check_config, source.model_or_path, source.revision))
    _agree(functools.partial(weights.try_update, tensors))
    return original(loader, source, *rest, **keywords)


def _check_config(model: str, revision: str | None) -> None:
    """The same tensors can mean other weights, as GPTQ's two kinds of zero points do."""
    settings = flags.settings_of(seams.CURRENT_ARGS.get()())
    if (served := settings.checkpoint) and served.details is not None:
        found = manager.installed().describe(ModelFiles(model, revision), settings.plugins)
        if found is None or found[1].details != served.details:
            raise AccelError(f"The quantization_config of {model} is not the served model's.")


def _update_from_tensors(
    original: Callable[..., Answer], updater: Any, named_tensors: Any, **keywords: Any
) -> Answer:
    if not (weights := _plugin_weights(updater)):
        return original(updater, named_tensors, **keywords)
    model = updater.get_model()
    load, load_directly = model.load_weights, seams.LOAD_DIRECTLY.get()

    def try_and_load(tensors: Tensors) -> Any:
        _agree(functools.partial(weights.try_update, tensors := list(tensors)))
        return load(tensors)

    def try_and_load_directly(_: Any, tensors: Tensors) -> None:
        empty = {name for name, weight in model.named_parameters() if not weight.numel()}
        if ours := sorted(empty & {name for name, _ in tensors}):
            raise _Refused(f"The load format 'direct' cannot convert {ours[0]}. Drop the format.")
        _agree(lambda: weights.try_update(tensors, functools.partial(load_directly, model)))
        load_directly(model, tensors)
        if weights.head:
            weights.head.follow_tied_weight()

    try:
        with (
            seams.replaced(model, "load_weights", try_and_load),
            seams.replaced(*seams.LOAD_DIRECTLY.place(), try_and_load_directly),
        ):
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


def _agree(trial: Callable[[], None]) -> None:
    """Raises `_Refused` on every rank if the trial fails on any."""
    cause = None
    try:
        trial()
    except Exception as error:
        cause = str(error) if isinstance(error, AccelError) else f"{explain(error)}."
    if first := next(filter(None, seams.gather(cause)), None):
        raise _Refused(first)
