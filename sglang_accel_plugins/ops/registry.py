"""Make a function a torch operator, which torch.compile calls as it is and does not look into."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_accel_plugins.kernels.layout import dense


def register(
    name: str,
    schema: str,
    run: Callable[..., Any],
    like: Callable[..., Any],
    devices: tuple[str, ...] = ("cuda",),
) -> None:
    """Defines `torch.ops.sglang_accel.<name>`. `like` makes an empty result of the right shape."""
    torch.library.define(f"sglang_accel::{name}", schema)
    torch.library.impl(f"sglang_accel::{name}", devices, run)
    torch.library.register_fake(f"sglang_accel::{name}", like)


def register_norm(
    name: str,
    last_argument: str,
    run: Callable[..., list[torch.Tensor]],
    result_type: Callable[[torch.Tensor, Any], torch.dtype],
) -> None:
    """An RMSNorm that returns its result and, given a residual, the sum.

    `run` gets dense tensors with at least one row. `result_type` gets `x` and the last argument.
    """

    def like(x: torch.Tensor, residual: torch.Tensor | None, *rest: Any) -> list[torch.Tensor]:
        out = x.new_empty(x.shape, dtype=result_type(x, rest[-1]))
        return [out] if residual is None else [out, x.new_empty(x.shape)]

    def checked(
        x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, *rest: Any
    ) -> list[torch.Tensor]:
        if weight.shape != x.shape[1:] or (residual is not None and residual.shape != x.shape):
            raise ValueError(
                f"A norm of width {len(weight)} got {tuple(x.shape)}, or another residual."
            )
        if not len(x):
            return like(x, residual, *rest)
        return run(dense(x), None if residual is None else dense(residual), dense(weight), *rest)

    arguments = f"Tensor x, Tensor? residual, Tensor weight, float epsilon, {last_argument}"
    register(name, f"({arguments}) -> Tensor[]", checked, like)
