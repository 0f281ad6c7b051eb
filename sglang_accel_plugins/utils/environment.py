"""Every environment variable of ours. Each is read when it is needed."""

import os
from pathlib import Path

CACHE_DIR = "SGLANG_ACCEL_CACHE_DIR"  # where tuning results and calibration statistics are kept
TUNE = "SGLANG_ACCEL_TUNE"  # "1": measure the shapes that have no stored plan
RETUNE = "SGLANG_ACCEL_RETUNE"  # "1": measure all shapes, whatever is stored


def cache_dir() -> Path:
    if chosen := os.environ.get(CACHE_DIR):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "sglang-accel-plugins")


def tune() -> bool:
    return os.environ.get(TUNE) == "1" or retune()


def retune() -> bool:
    return os.environ.get(RETUNE) == "1"
