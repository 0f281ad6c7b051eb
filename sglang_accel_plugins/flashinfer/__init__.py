"""RMSNorms and gated activations on FlashInfer's kernels.

Every engine imports this module, so whatever needs torch or FlashInfer is imported inside a hook.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from typing import Any

from sglang_accel_plugins import (
    AccelError,
    EngineInfo,
    GateImplementation,
    GateLayer,
    LeftAlone,
    NormImplementation,
    NormLayer,
    Problem,
    hookimpl,
)
from sglang_accel_plugins.core.report import Count
from sglang_accel_plugins.core.requirements import check_16_bits, device_problems, library_problems
from sglang_accel_plugins.utils.versions import installed_version

# As in the `flashinfer` extra. The checks in `operators` are written for these versions' kernels.
_NEEDS = {"flashinfer-python": ">=0.7.2,<0.8"}
# The CUDA kernel that adds a residual keeps the row in shared memory, in fp32.
_MAX_NORM_WIDTH = 16384


def _can_compile() -> bool:
    """Whether nvcc is in a place where FlashInfer searches for it."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return bool(shutil.which(f"{home}/bin/nvcc"))
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from device_problems(device, (8, 0), "an A100, an RTX 30")
    if device == "cuda":
        yield from library_problems(_NEEDS)
        if not _can_compile() and not installed_version("flashinfer-jit-cache"):
            yield Problem(
                "FlashInfer compiles its activations with nvcc, which was not found.",
                "Set CUDA_HOME to a CUDA toolkit, or install flashinfer-jit-cache.",
            )


@hookimpl
def accel_check(engine: EngineInfo) -> None:
    check_16_bits("The flashinfer plugin", engine)
    if engine.deterministic:
        raise AccelError(
            "Deterministic inference needs SGLang's own norms, which the flashinfer plugin "
            "replaces. Drop --enable-deterministic-inference, or --plugin flashinfer."
        )


@hookimpl
def accel_norm(engine: EngineInfo, layer: NormLayer) -> NormImplementation | LeftAlone:
    from sglang_accel_plugins.flashinfer.layers import RmsNorm

    if layer.width > _MAX_NORM_WIDTH:
        return LeftAlone(f"wider than {_MAX_NORM_WIDTH:,}")
    return RmsNorm(layer, engine)


@hookimpl
def accel_gate(engine: EngineInfo, layer: GateLayer) -> GateImplementation:
    from sglang_accel_plugins.flashinfer.layers import Gate

    return Gate(layer, engine)


@hookimpl
def accel_warm_up(engine: EngineInfo, norms: Sequence[Any], gates: Sequence[Any]) -> dict[str, Any]:
    if engine.device == "cuda":
        from sglang_accel_plugins.flashinfer.warm_up import warm_up

        warm_up(norms, gates, engine.dtype)
    return {"norms": Count(len(norms)), "activations": Count(len(gates))}
