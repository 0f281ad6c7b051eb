"""Every environment variable of ours. Each is read when it is needed."""

import os
from pathlib import Path

CACHE_DIR = "SGLANG_ACCEL_CACHE_DIR"  # where tuning results and calibration statistics are kept
RETUNE = "SGLANG_ACCEL_RETUNE"  # "1": measure again, whatever is stored or shipped


def cache_dir() -> Path:
    if chosen := os.environ.get(CACHE_DIR):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "sglang-accel-plugins")


def retune() -> bool:
    return os.environ.get(RETUNE) == "1"
