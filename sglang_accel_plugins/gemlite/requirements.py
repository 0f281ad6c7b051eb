"""What the plugin needs of a machine."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from sglang_accel_plugins import Problem
from sglang_accel_plugins.versions import installed_version

# As in the `gemlite` extra. We use torchao's private HQQ solver and gemlite's kernel signatures.
_TO_QUANTIZE = {"torchao": ">=0.18,<0.19"}
_TO_MULTIPLY = {"gemlite": ">=0.6,<0.7", "triton": ">=3.6"}


def problems(device: str) -> Iterator[Problem]:
    if device not in ("cuda", "cpu"):
        yield Problem(f"It does not run on {device!r}.", "Use an NVIDIA GPU.")
        return
    for library, needed in (_TO_QUANTIZE | (_TO_MULTIPLY if device == "cuda" else {})).items():
        found = installed_version(library)
        if found is None or not SpecifierSet(needed).contains(found, prereleases=True):
            cause = f"{library} {found} is not supported." if found else f"{library} is missing."
            yield Problem(cause, f"Run: pip install '{library}{needed}'")
    if device == "cuda":
        import torch

        if torch.version.hip or not torch.cuda.is_available():
            yield Problem("No NVIDIA GPU was found.", "For a dry run, use --device cpu.")
        else:
            yield from gpu_problems(
                torch.cuda.get_device_name(), torch.cuda.get_device_capability()
            )


def gpu_problems(name: str, capability: tuple[int, int]) -> Iterator[Problem]:
    if capability < (8, 0):
        yield Problem(
            f"The {name} has compute capability {capability[0]}.{capability[1]}.",
            "Use a GPU with 8.0 or more: an A100, an RTX 30 or anything newer.",
        )
