"""Accelerator plugins for an unmodified SGLang. A plugin's author imports these names."""

from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles
from sglang_accel_plugins.core.report import Count
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.expert_types import (
    ExpertActivation,
    ExpertsImplementation,
    ExpertsLayer,
    Routed,
)
from sglang_accel_plugins.hookspecs import CalibrationText, EngineInfo, Problem, hookimpl
from sglang_accel_plugins.layer_types import (
    EncodedWeight,
    GateImplementation,
    GateLayer,
    HeadLayer,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    Norm,
    NormImplementation,
    NormLayer,
    StaticFp8,
    StoredLinear,
    StoredMatrix,
)
from sglang_accel_plugins.overlap_types import Overlap, OverlapPlan, ParallelLinear, ParallelModel
from sglang_accel_plugins.settings import Option, Settings

__all__ = [
    "AccelError",
    "CalibrationText",
    "Checkpoint",
    "Count",
    "EncodedWeight",
    "EngineInfo",
    "ExpertActivation",
    "ExpertsImplementation",
    "ExpertsLayer",
    "GateImplementation",
    "GateLayer",
    "HeadLayer",
    "LeftAlone",
    "LinearImplementation",
    "LinearLayer",
    "ModelFiles",
    "Norm",
    "NormImplementation",
    "NormLayer",
    "Option",
    "Overlap",
    "OverlapPlan",
    "ParallelLinear",
    "ParallelModel",
    "Problem",
    "Routed",
    "Settings",
    "StaticFp8",
    "StoredLinear",
    "StoredMatrix",
    "hookimpl",
]
