"""Diagnose a missing or broken installation of Transformer Engine (TE)."""

import functools
import importlib
import warnings

from sglang_accel_plugins import Problem
from sglang_accel_plugins.utils.versions import installed_version

# As in the `te-overlap` extra. It is pinned, since we use classes outside TE's public API.
VERSION = "2.21"
_INSTALL = (
    f"Run: pip install --no-build-isolation 'transformer-engine[pytorch,core-cu13]=={VERSION}.*'"
)
_NO_EXTENSION = Problem(
    "Transformer Engine has no torch extension.",
    f"It compiles one, which needs nvcc and the cuDNN and NCCL headers. {_INSTALL}",
)
_OLD_CUBLAS = Problem(
    "Transformer Engine needs a newer cuBLAS than the one that torch pins.",
    "Run: pip install --no-deps --upgrade 'nvidia-cublas>=13.2,<14' "
    "(pip check will then name torch's pin).",
)


@functools.cache
def te_problems() -> list[Problem]:
    version = installed_version("transformer-engine")
    if version is None:
        return [Problem("Transformer Engine is not installed.", _INSTALL)]
    if not version.startswith(f"{VERSION}."):
        return [Problem(f"Transformer Engine {version} is not supported.", _INSTALL)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module("torch")  # First, so that TE gets torch's cuBLAS as in SGLang.
            importlib.import_module("transformer_engine.pytorch")
    except Exception as error:
        return _explain(error)
    return []


def _explain(error: Exception) -> list[Problem]:
    text = str(error)
    if "undefined symbol: cublas" in text:
        from_wheels = installed_version("transformer-engine-cu13")
        lacks_extension = from_wheels and not installed_version("transformer-engine-torch")
        return [_OLD_CUBLAS, _NO_EXTENSION] if lacks_extension else [_OLD_CUBLAS]
    if "meta package" in text:
        cause = "Transformer Engine has only its Python part: no core and no torch extension."
        return [Problem(cause, _NO_EXTENSION.fix)]
    if isinstance(error, FileNotFoundError) and "torch" in text:
        return [_NO_EXTENSION]
    cause = f"Transformer Engine fails to load ({type(error).__name__}: {text})."
    return [Problem(cause, f"Uninstall its three packages. Then: {_INSTALL.removeprefix('Run: ')}")]
