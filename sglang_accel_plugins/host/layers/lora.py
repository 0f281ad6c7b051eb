"""Which layers LoRA adapters may wrap."""

import functools
import re
from typing import Any

from sglang_accel_plugins.host import seams


def may_target(resolved: Any, names: re.Pattern[str]) -> bool:
    if not (resolved.enable_lora or resolved.lora_paths):
        return False
    targets = resolved.lora_target_modules or [
        _targets_of(adapter.lora_path) for adapter in resolved.lora_paths
    ]
    return any(map(names.search, targets))


@functools.cache
def _targets_of(adapter: str) -> str:
    return str(seams.LORA_CONFIG.get()(adapter).target_modules)
