"""FlashInfer's kernels as torch operators, which take any layout and any number of rows.

The kernels do not check their limits on alignment and size, so inputs are copied or split to fit.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from sglang_accel_plugins.flashinfer import reference
from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.ops.registry import register

# At this size the CuTe norm kernels recompile. At twice this size, the 32-bit offsets of the CUDA
# norm kernels overflow.
TOO_MANY_ELEMENTS = 2**31


def _kernel(name: str, x: torch.Tensor) -> Any:
    if not x.is_cuda:
        return getattr(reference, name)
    import flashinfer

    return getattr(flashinfer, name)


def _row_chunks(*tensors: torch.Tensor) -> Iterable[Sequence[torch.Tensor]]:
    """Split the tensors alike into non-empty chunks of fewer than TOO_MANY_ELEMENTS."""
    rows, width = tensors[0].shape
    if rows * width < TOO_MANY_ELEMENTS:
        return [tensors] if rows else []
    step = (TOO_MANY_ELEMENTS - 1) // width // 64 * 64  # Multiples of 64 rows stay aligned.
    return zip(*(torch.split(tensor, step) for tensor in tensors), strict=True)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """`x` if its layout suits the norm kernels, or else a contiguous copy."""
    if x.is_contiguous():
        fits = x.data_ptr() % 128 == 0
    else:
        aligned = x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0 and x.stride(1) == 1
        fits = aligned and 0 < len(x) * x.stride(0) < TOO_MANY_ELEMENTS
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float, plus_one: bool) -> torch.Tensor:
    kernel = _kernel("gemma_rmsnorm" if plus_one else "rmsnorm", x)
    result = _norm_like(x)
    for rows, out in _row_chunks(x, result):
        kernel(_aligned(rows), dense(weight.detach()), epsilon, out)
    return result


def _norm_like(x: torch.Tensor, *rest: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def _add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float, plus_one: bool
) -> None:
    kernel = _kernel("gemma_fused_add_rmsnorm" if plus_one else "fused_add_rmsnorm", x)
    for given in _row_chunks(x, residual):
        used = [_aligned(tensor) for tensor in given]
        kernel(*used, dense(weight.detach()), epsilon)
        for tensor, result in zip(given, used, strict=True):
            if result is not tensor:
                tensor.copy_(result)


def _gate(x: torch.Tensor, function: str) -> torch.Tensor:
    result = _gate_like(x)
    if result.numel():  # No chunks are needed: these kernels have 64-bit offsets.
        _kernel(f"{function}_and_mul", x)(dense(x), result)
    return result


def _gate_like(x: torch.Tensor, *rest: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


_DEVICES = ("cuda", "cpu")
register(
    "flashinfer_norm",
    "(Tensor x, Tensor weight, float epsilon, bool plus_one) -> Tensor",
    _norm,
    _norm_like,
    _DEVICES,
)
register(
    "flashinfer_add_norm",
    "(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float epsilon, bool plus_one) -> ()",
    _add_norm,
    lambda *arguments: None,
    _DEVICES,
)
register("flashinfer_gate", "(Tensor x, str function) -> Tensor", _gate, _gate_like, _DEVICES)
