"""What plugins commonly need of a machine and of an engine."""

from collections.abc import Iterator, Mapping

from packaging.specifiers import SpecifierSet

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import EngineInfo, Problem
from sglang_accel_plugins.utils.versions import installed_version

FOR_FP8_ACTIVATIONS = ((8, 9), "an L4, an RTX 40, an H100")
"""For `device_problems`."""


def library_problems(needs: Mapping[str, str]) -> Iterator[Problem]:
    for library, needed in needs.items():
        found = installed_version(library)
        if found is None or not SpecifierSet(needed).contains(found, prereleases=True):
            cause = f"{library} {found} is not supported." if found else f"{library} is missing."
            yield Problem(cause, f"Run: pip install '{library}{needed}'")


def device_problems(device: str, least: tuple[int, int], examples: str) -> Iterator[Problem]:
    """For a plugin with a dry run, and kernels for GPUs of compute capability `least` or more."""
    if device not in ("cuda", "cpu"):
        yield Problem(f"It does not run on {device!r}.", "Use an NVIDIA GPU.")
    elif device == "cuda":
        import torch

        if torch.version.hip or not torch.cuda.is_available():
            yield Problem("No NVIDIA GPU was found.", "For a dry run, use --device cpu.")
        elif (found := torch.cuda.get_device_capability()) < least:
            yield Problem(
                f"The {torch.cuda.get_device_name()} has compute capability {found[0]}.{found[1]}.",
                f"Use a GPU with {least[0]}.{least[1]} or more: {examples} or anything newer.",
            )


def has_fp8(device: str) -> bool:
    return not any(device_problems(device, *FOR_FP8_ACTIVATIONS))


def check_16_bits(who: str, engine: EngineInfo) -> None:
    """For a plugin whose GPU kernels take only fp16 and bf16."""
    if engine.device == "cuda" and engine.dtype.itemsize != 2:
        raise AccelError(
            f"{who} cannot run in {engine.dtype} on a GPU. Use --dtype float16 or bfloat16."
        )
