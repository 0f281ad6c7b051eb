"""The memory layout that our kernels count on."""

import torch


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels take no strides, and another alignment would make Triton compile again."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
