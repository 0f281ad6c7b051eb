"""Accelerator plugins for an unmodified SGLang. A plugin's author imports these names."""

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import (
    EngineInfo,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    Problem,
    hookimpl,
)
from sglang_accel_plugins.settings import Option, Settings

__all__ = [
    "AccelError",
    "EngineInfo",
    "LeftAlone",
    "LinearImplementation",
    "LinearLayer",
    "Option",
    "Problem",
    "Settings",
    "hookimpl",
]
