"""Which kind of GPU the kernels run on."""

import functools

import torch


@functools.cache
def _generation() -> int:
    return torch.cuda.get_device_capability()[0]


def is_hopper() -> bool:
    return _generation() == 9


def has_pdl() -> bool:
    return _generation() >= 9
