"""The config of AutoRound, which borrows GPTQ's layout or AWQ's."""

import re

from sglang_accel_plugins import Checkpoint
from sglang_accel_plugins.quant.formats.config import Section
from sglang_accel_plugins.quant.formats.wna16 import rules
from sglang_accel_plugins.quant.formats.wna16.rules import Layout, NotServed, Rules, Storage

METHOD = "auto-round"
_LAYOUTS: dict[str, Layout] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_IS_PATTERN = re.compile(r"[*^$|()\[\]?+\\]")


def describe(config: Section) -> Checkpoint:
    packing = (config.text("packing_format") or _older_packing(config)).lower()
    if packing not in _LAYOUTS:
        raise NotServed(f"its packing_format is {packing}, which the plugin does not read")
    default = _storage(config, _LAYOUTS[packing])
    modules = [
        (name, _storage(own, _LAYOUTS[packing], default))
        for name, own in config.sections("extra_config")
    ]
    overrides = [
        (rules.checked_pattern(name) if _IS_PATTERN.search(name) else f"{re.escape(name)}$", own)
        for name, own in sorted(modules, key=lambda module: bool(_IS_PATTERN.search(module[0])))
    ]
    if blocks := _blocks(config):
        overrides.append((f"(?!{'|'.join(map(re.escape, blocks))})", None))
    found, version = Rules(default, tuple(overrides)), config.text("autoround_version")
    is_stock = packing != "auto_round" and all(
        own.symmetric or own.layout == "awq" for own in found.storages
    )
    producer = version and f"auto-round {version}"
    return rules.summary(METHOD, found, (), modules, producer=producer, needs_plugin=not is_stock)


def _older_packing(config: Section) -> str:
    """Before `packing_format`, a `backend` such as auto_round:gptq:exllamav2 named the layout."""
    backend = config.text("backend") or "auto"
    return "auto_round:gptq" if backend == "auto" else ":".join(backend.split(":")[:2])


def _blocks(config: Section) -> list[str]:
    """Only modules whose names start with one of these are quantized."""
    given = config.get("block_name_to_quantize", (str, list), "names") or []
    names = given.split(",") if isinstance(given, str) else given
    lists = (own if isinstance(own, list) else [own] for own in names)
    return [str(name).strip() for own in lists for name in own]


def _storage(own: Section, layout: Layout, base: Storage | None = None) -> Storage | None:
    bits, group = rules.bits_and_group(own, base)
    if bits >= 16:
        return None
    if not (kind := own.text("data_type") or "int").startswith("int") or kind.endswith("_dq"):
        raise NotServed(f"its data_type is {kind}, and the plugin reads int")
    if (activations := own.number("act_bits") or 16) < 16:
        raise NotServed(f"its activations have {activations} bits, and the plugin's have 16")
    symmetric = own.flag("sym", base.symmetric if base else True)
    return Storage(layout, bits, group, symmetric and layout != "awq")
