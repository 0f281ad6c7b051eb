"""The config of AutoAWQ, and of the tools that write its format."""

import re

from sglang_accel_plugins import Checkpoint
from sglang_accel_plugins.quant.formats.config import Section
from sglang_accel_plugins.quant.formats.wna16 import rules
from sglang_accel_plugins.quant.formats.wna16.rules import NotServed, Rules, Storage

METHOD = "awq"


def describe(config: Section) -> Checkpoint:
    for key in ("version", "format", "checkpoint_format"):
        if (version := (config.text(key) or "gemm").lower()) != "gemm":
            raise NotServed(f"its {key} is {version}, and the plugin reads gemm")
    if "llm-awq" in (config.text("backend") or "").lower():
        raise NotServed("its backend is llm-awq, and the plugin reads AutoAWQ's gemm")
    # The zero points are stored even where zero_point is false.
    default = Storage("awq", *rules.bits_and_group(config), symmetric=False)
    excluded = config.names("modules_to_not_convert")
    overrides = tuple((f".*{re.escape(name)}", None) for name in sorted(excluded))
    return rules.summary(METHOD, Rules(default, overrides), excluded)
