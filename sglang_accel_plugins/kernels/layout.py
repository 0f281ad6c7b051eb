"""The memory layout that our kernels count on."""

from collections.abc import Iterator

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


def padded_slabs(weight: torch.Tensor, depth: int, rows: int) -> Iterator[torch.Tensor]:
    """So many of a weight's rows at a time, with `depth` inputs each."""
    for slab in torch.split(weight, rows):
        # Padding meets only zero inputs. Repeating a weight keeps its group's range as it is.
        yield torch.cat([slab, slab[:, -1:].expand(-1, depth - slab.shape[1])], dim=1)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """From [..., width] to [rows, width]."""
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
