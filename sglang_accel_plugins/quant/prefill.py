"""`--torchao-prefill`, which the gemlite, torchao and wna16 plugins share."""

from collections.abc import Collection

from sglang_accel_plugins.core.requirements import FOR_FP8_ACTIVATIONS, device_problems, has_fp8
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.hookspecs import EngineInfo
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.settings import Option, Settings

MAX_BITS = 4
"""FP8 has four significant bits. It would undo what wider weights gain."""
OPTION = Option(
    "torchao_prefill",
    f"fp8 multiplies more than {MAX_16_BIT_TOKENS} tokens at a time in FP8, which is faster and a "
    f"little less exact. It is for a --torchao-config or a checkpoint of at most "
    f"{MAX_BITS} bits.",
    for_checkpoints=True,
    any_case=True,
)


def in_fp8(settings: Settings) -> bool:
    value = settings.get(OPTION.name)
    if value not in (None, "fp8"):
        raise AccelError(f"{OPTION.flag} takes only fp8, not {value!r}. Drop it to keep 16 bits.")
    return value is not None


def variants(flags: str, device: str) -> list[str]:
    """The flags of a 4-bit model, and the same with FP8 prefill if this GPU can run it."""
    return [flags, *[f"{flags} {OPTION.flag} fp8"] * has_fp8(device)]


def check(settings: Settings, engine: EngineInfo, bits: Collection[int]) -> None:
    """`bits` are those of the model's schemes."""
    if not in_fp8(settings):
        return
    if all(own > MAX_BITS for own in bits):
        raise AccelError(
            f"{OPTION.flag} fp8 is for weights of at most {MAX_BITS} bits, and this model has "
            "none. Drop it, or use --torchao-config fp8dq-per_row, which has FP8 GEMMs anyway."
        )
    if engine.most_tokens is not None and engine.most_tokens <= MAX_16_BIT_TOKENS:
        raise AccelError(
            f"{OPTION.flag} fp8 starts above {MAX_16_BIT_TOKENS} tokens, but prefills have at most "
            f"{engine.most_tokens}. Raise --chunked-prefill-size, or drop it."
        )
    for problem in device_problems(engine.device, *FOR_FP8_ACTIVATIONS):
        raise AccelError(f"{OPTION.flag} fp8 cannot run. {problem} Drop it to keep 16 bits.")
