"""How each module of a checkpoint is stored, in terms that all four configs come down to."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from sglang_accel_plugins import AccelError, Checkpoint, ModelFiles
from sglang_accel_plugins.quant.formats.config import Section, quantization_config
from sglang_accel_plugins.quant.scheme import Scheme

Layout = Literal["gptq", "gptq_v2", "awq", "pack-quantized"]
_MIN_GROUP = 32
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Older checkpoints have nothing in config.json."""
_ALIASES = {"auto_round": "auto-round", "compressed_tensors": "compressed-tensors"}


class NotServed(Exception):
    """The message says why, as in "its version is gemv"."""


@dataclass(frozen=True)
class Storage:
    layout: Layout
    bits: int
    group: int | None
    symmetric: bool
    act_order: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise NotServed(f"it has weights of {self.bits} bits, and the plugin serves 4 and 8")
        if self.group is not None and (self.group < 1 or self.group % _MIN_GROUP):
            raise NotServed(f"it has groups of {self.group}, which is no multiple of {_MIN_GROUP}")

    @property
    def algorithm(self) -> str:
        return f"W{self.bits}A16"

    @property
    def scheme(self) -> Scheme:
        return Scheme.wna16(self.bits, self.group, self.act_order)


def matches_start(module: str, pattern: str) -> bool:
    return re.match(pattern, module) is not None


@dataclass(frozen=True)
class Rules:
    default: Storage | None
    overrides: tuple[tuple[str, Storage | None], ...] = ()
    """The first pattern that matches a module counts. None leaves it in 16 bits."""
    matches: Callable[[str, str], bool] = matches_start

    @property
    def storages(self) -> set[Storage]:
        return set(filter(None, (self.default, *(own for _, own in self.overrides))))

    def of(self, module: str) -> Storage | None:
        found = (own for pattern, own in self.overrides if self.matches(module, pattern))
        return next(found, self.default)

    def of_packed(self, module: str) -> Storage:
        """For a module whose tensors are packed. Writers rename modules, so those overrule."""
        only = next(iter(self.storages)) if len(self.storages) == 1 else None
        if storage := self.of(module) or self.default or only:
            return storage
        raise AccelError(f"{module} is quantized, but the checkpoint's config gives it no scheme.")


def checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise NotServed(f"its pattern {pattern!r} is wrong ({error})") from None
    return pattern


def bits_and_group(section: Section, base: Storage | None = None) -> tuple[int, int | None]:
    """As GPTQ, AWQ and AutoRound write them. `base` has those that an override leaves out."""
    bits, group = (
        next((n for key in keys if (n := section.number(key)) is not None), inherited)
        for keys, inherited in (
            (("bits", "w_bit"), base.bits if base else None),
            (("group_size", "q_group_size"), (base.group or -1) if base else None),
        )
    )
    if bits is None or group is None:
        raise NotServed(f"its config has no {'group_size' if bits else 'bits'}")
    return bits, None if group == -1 else group


def summary(
    method: str,
    rules: Rules,
    excluded: Iterable[str] = (),
    modules: Iterable[tuple[str, Storage | None]] = (),
    **facts: Any,
) -> Checkpoint:
    if not rules.storages:
        raise NotServed("its config gives no module a scheme")
    algorithms = {own.algorithm for own in rules.storages}
    groups = {own.group or -1 for own in rules.storages}
    return Checkpoint(
        method,
        algorithms.pop() if len(algorithms) == 1 else "MIXED",
        group_size=groups.pop() if len(groups) == 1 else None,
        excluded=tuple(excluded),
        modules=tuple((name, own.algorithm if own else None) for name, own in modules),
        opt_in=True,
        details=rules,
        **facts,
    )


def _config(files: ModelFiles) -> tuple[str, Section] | None:
    """The method, and its settings."""
    if block := quantization_config(files) or quantization_config(files, "compression_config"):
        method = str(block.text("quant_method")).lower()
        return _ALIASES.get(method, method), block
    for name, method in _OWN_FILES.items() if files.is_local else ():
        if own := files.read_json(name):
            section = Section(files.label(name), own)
            return (section.text("quant_method") or method).lower(), section
    return None


def describer(
    method: str, describe: Callable[[Section], Checkpoint]
) -> Callable[[ModelFiles], Checkpoint | None]:
    """A config that cannot be served is no error, since SGLang may know better."""

    def described(files: ModelFiles) -> Checkpoint | None:
        found = _config(files)
        if found is None or found[0] != method:
            return None
        try:
            return describe(found[1])
        except (NotServed, AccelError) as error:
            return Checkpoint(
                method, method.upper(), not_served=str(error).rstrip("."), opt_in=True
            )

    return described


def scheme_for(checkpoint: Checkpoint, module: str) -> Scheme | None:
    storage: Storage | None = checkpoint.details.of(module)
    return storage.scheme if storage else None
