"""The memory layout that our kernels count on."""

import torch


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels take no strides, and another alignment would make Triton compile again."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def pad_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """A dense tensor of so many rows, of which the added ones are zero."""
    if len(tensor) == rows:
        return dense(tensor)
    padded = tensor.new_empty((rows, *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    padded[len(tensor) :].zero_()
    return padded


def pad_last(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Append zeros along the last axis, up to `size`."""
    missing = size - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """From [..., width] to [tokens, width]."""
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
