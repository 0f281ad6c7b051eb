"""What `compare` measures: stock, and the user's variants or those that the plugins suggest."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles
from sglang_accel_plugins.cli import host_flags, inspect
from sglang_accel_plugins.cli.terminal import say
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.settings import flag_of

# Key and value are the same fit on the same kernels. The key is tried only if the value cannot run.
_EQUIVALENT = {"int4wo-64": "gemlite-32-4-64"}


class Variant(NamedTuple):
    name: str
    flags: list[str]
    serving: list[str]
    """The flags that a user needs for the same engine."""


def plan(
    shared: Sequence[str], given: Sequence[list[str]], baseline: str | None, device: str
) -> list[Variant]:
    """Stock comes first. It serves `baseline`, if there is one."""
    known = host_flags.peek(shared)
    try:
        owner, checkpoint = inspect.describe(ModelFiles(known.model_path, known.revision))
    except AccelError:
        if not given:
            raise
        owner, checkpoint = None, Checkpoint("", None)  # SGLang reads more, such as GGUF files.
    all_off = ["--no-plugin", ",".join(manager.installed().names)]
    owner_off = ["--no-plugin", owner] if owner and not checkpoint.opt_in else []
    # The shared flags may turn a plugin on too, and stock's command has to undo that.
    ours = tuple(map(flag_of, manager.installed().keywords))
    undo = all_off if known.config or any(flag.startswith(ours) for flag in shared) else None
    if baseline:
        original = ["--model-path", baseline, *host_flags.without(shared, "model_path", "revision")]
        stock = Variant("stock", [*original, *all_off], [*original, *(undo or ())])
    elif checkpoint.needs_plugin:
        raise AccelError(
            f"Stock SGLang cannot read this {checkpoint.method} checkpoint. Name the 16-bit model "
            "to compare it with: --baseline MODEL"
        )
    else:
        stock = Variant("stock", [*shared, *all_off], [*shared, *(undo or owner_off)])
        if checkpoint.method:
            say("The model is quantized, and so is stock. For 16 bits, add --baseline MODEL.")

    variants = list(given) or _distinct([*_suggested(checkpoint, device, known.tp_size)])
    if not given and baseline and not checkpoint.needs_plugin:
        variants.insert(0, owner_off or all_off)  # SGLang's own code on the checkpoint.
    named = {shlex.join(own) or "no further flags": [*shared, *own] for own in variants}
    return [stock, *(Variant(name, flags, flags) for name, flags in named.items())]


def _distinct(variants: list[list[str]]) -> list[list[str]]:
    preferred = ([_EQUIVALENT.get(word, word) for word in own] for own in variants)
    return [
        own
        for own, other in zip(variants, preferred, strict=True)
        if other == own or other not in variants
    ]


def _suggested(checkpoint: Checkpoint, device: str, ranks: int) -> Iterator[list[str]]:
    plugins = manager.installed()
    facts = {"checkpoint": checkpoint if checkpoint.method else None, "device": device}
    for name, plugin in plugins.plugins.items():
        try:
            own = [shlex.split(v) for v in plugin.ask("accel_variants", ranks=ranks, **facts) or ()]
        except manager.FAULTS as error:
            say(f"Not trying {name}, which failed: {explain(error)}")
            continue
        if own and (problems := [problem for problem in plugin.problems(device) if problem.blocks]):
            say(f"Not trying {name}. {' '.join(map(str, problems))}")
        else:
            yield from own
