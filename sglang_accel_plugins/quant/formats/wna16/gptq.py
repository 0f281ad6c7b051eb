"""The config of AutoGPTQ, GPTQModel and transformers."""

from sglang_accel_plugins import Checkpoint
from sglang_accel_plugins.quant.formats.config import Section
from sglang_accel_plugins.quant.formats.wna16 import rules
from sglang_accel_plugins.quant.formats.wna16.rules import Layout, NotServed, Rules, Storage

METHOD = "gptq"


def describe(config: Section) -> Checkpoint:
    layout, meta = _layout(config), config.section("meta")
    default = _storage(config, config, layout)
    modules = []
    for pattern, own in config.sections("dynamic"):
        storage = None if pattern.startswith("-:") else _storage(own, config, layout, default)
        modules.append((pattern.removeprefix("-:").removeprefix("+:"), storage))
    found = Rules(default, tuple((rules.checked_pattern(name), own) for name, own in modules))
    return rules.summary(
        METHOD,
        found,
        modules=modules,
        producer=", ".join(meta.names("quantizer")) or None if meta else None,
        needs_plugin=not all(own.symmetric for own in found.storages),
    )


def _layout(config: Section) -> Layout:
    name = (config.text("checkpoint_format") or config.text("format") or METHOD).lower()
    name = "marlin" if config.flag("is_marlin_format") else name
    if name not in ("gptq", "gptq_v2"):
        raise NotServed(f"its checkpoint_format is {name}, and the plugin reads gptq and gptq_v2")
    if (words := config.text("pack_dtype") or "int32") != "int32":
        raise NotServed(f"its pack_dtype is {words}, and the plugin reads int32")
    if config.section("adapter"):
        raise NotServed("it comes with an adapter, which the plugin would not apply")
    return "gptq" if name == "gptq" else "gptq_v2"


def _storage(own: Section, config: Section, layout: Layout, base: Storage | None = None) -> Storage:
    def flag(key: str, default: bool = False) -> bool:
        return own.flag(key, config.flag(key, default))

    bits, group = rules.bits_and_group(own, base)
    # Whether columns really moved is for g_idx to say: with static_groups, none did.
    return Storage(layout, bits, group, flag("sym", True), flag("desc_act") and group is not None)
