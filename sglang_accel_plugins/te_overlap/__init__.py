"""Overlap tensor-parallel communication with the GEMMs of large prefills.

Every engine imports this module, so whatever needs torch or TE is imported inside a hook.
"""

from collections.abc import Iterable

from sglang_accel_plugins import (
    AccelError,
    EngineInfo,
    Option,
    OverlapPlan,
    ParallelModel,
    Problem,
    Settings,
    hookimpl,
)
from sglang_accel_plugins.core.requirements import device_problems
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.quant import prefill
from sglang_accel_plugins.te_overlap.install import te_problems

_BACKENDS, _MIN_TOKENS = ("auto", "te", "torch"), 1024
# A prefill is cut into up to four chunks. Even a short last one needs enough tokens to run in FP8.
_MIN_TOKENS_IN_FP8 = 6 * MAX_16_BIT_TOKENS


@hookimpl
def accel_options() -> Iterable[Option]:
    return [
        Option("enable_te", "The same as --plugin te-overlap.", bool),
        Option(
            "te_backend",
            f"With --enable-te: {', '.join(_BACKENDS)}. The default is auto.",
            any_case=True,
        ),
        Option(
            "te_min_tokens",
            f"With --enable-te: the smallest prefill to overlap. The default is {_MIN_TOKENS}.",
            int,
        ),
    ]


@hookimpl
def accel_wanted(settings: Settings) -> bool:
    return bool(settings.get("enable_te"))


@hookimpl
def accel_problems(device: str) -> Iterable[Problem]:
    yield from device_problems(device, (8, 0), "an A100")
    for problem in te_problems():
        yield Problem(f"Only its torch backend can run: {problem.cause}", problem.fix, blocks=False)


@hookimpl
def accel_variants(ranks: int) -> list[str]:
    return ["--plugin te-overlap"] if ranks > 1 else []


@hookimpl
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    backend = settings.get("te_backend", "auto")
    if backend not in _BACKENDS:
        raise AccelError(f"--te-backend takes {', '.join(_BACKENDS)}, not {backend!r}.")
    min_tokens = settings.get("te_min_tokens", _MIN_TOKENS)
    if min_tokens < 1:
        raise AccelError(f"--te-min-tokens has to be 1 or more, not {min_tokens}.")
    if engine.most_tokens is not None and min_tokens > engine.most_tokens:
        raise AccelError(
            f"No prefill would overlap: this engine's have up to {engine.most_tokens} tokens, and "
            f"--te-min-tokens is {min_tokens}. Lower it, or raise --chunked-prefill-size."
        )
    if prefill.in_fp8(settings) and min_tokens < _MIN_TOKENS_IN_FP8:
        raise AccelError(
            f"With {prefill.OPTION.flag} fp8, --te-min-tokens has to be {_MIN_TOKENS_IN_FP8} or "
            f"more, not {min_tokens}. A smaller prefill's chunks could be too short for FP8."
        )
    if engine.deterministic:
        raise AccelError(
            "The te-overlap plugin sums in another order for large batches, so it cannot serve "
            "--enable-deterministic-inference."
        )
    if backend == "te" and engine.device != "cuda":
        raise AccelError("--te-backend te needs GPUs. For a dry run, use --te-backend torch.")
    if backend == "te" and (problems := te_problems()):
        raise AccelError(f"--te-backend te cannot run. {' '.join(map(str, problems))}")


@hookimpl
def accel_overlap(settings: Settings, model: ParallelModel) -> OverlapPlan:
    from sglang_accel_plugins.te_overlap.plan import make_plan

    backend = settings.get("te_backend", "auto")
    return make_plan(model, backend, settings.get("te_min_tokens", _MIN_TOKENS))
