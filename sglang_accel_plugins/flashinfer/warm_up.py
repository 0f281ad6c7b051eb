"""Compile each kernel that the layers can call, and validate it against the reference."""

import functools
from collections.abc import Callable, Sequence

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.flashinfer.layers import Gate, RmsNorm

_Run = Callable[[torch.Tensor], torch.Tensor]
_ROWS, _GATE_WIDTH = 5, 1024  # An activation is compiled once for all widths.


def warm_up(norms: Sequence[RmsNorm], gates: Sequence[Gate], dtype: torch.dtype) -> None:
    for norm in {(norm.width, norm.plus_one): norm for norm in norms}.values():
        run = functools.partial(_run_norm, norm)
        _check(f"RMSNorm of width {norm.width}", run, (3, _ROWS, norm.width), dtype)
    for gate in {gate.function: gate for gate in gates}.values():
        _check(f"{gate.function} activation", gate.apply, (_ROWS, 2 * _GATE_WIDTH), dtype)


def _run_norm(norm: RmsNorm, values: torch.Tensor) -> torch.Tensor:
    """Run contiguous and strided inputs, since each has kernels of its own."""
    results = []
    for stride in (norm.width, norm.width // 8 * 8 + 8):
        x, residual, weights = (
            part.new_empty_strided(part.shape, (stride, 1)).copy_(part) for part in values
        )
        results += [norm.apply(x, weights[0]), x, residual]
        norm.add_and_apply(x, residual, weights[0])
    return torch.stack(results)


def _check(name: str, run: _Run, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Compare `run` on the GPU with `run` on the CPU, where the operators use the reference."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator, device="cpu").to(dtype)
    fix = "Start without --plugin flashinfer."
    try:
        result = run(values.cuda()).cpu().float()
    except Exception as error:
        raise AccelError(f"FlashInfer's {name} does not run: {error}\n{fix}") from error
    expected = run(values.float())
    # The result is rounded once. GELU's tanh is an approximation, good to 11 bits.
    error_bound = 2 * torch.finfo(dtype).eps
    if not (result - expected).norm() <= error_bound * expected.norm():
        raise AccelError(f"FlashInfer's {name} gives wrong values on this GPU. {fix}")
