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
