"""Which kind of GPU the kernels run on."""

import functools
from typing import Any, NamedTuple

import torch


class Hardware(NamedTuple):
    """The figures that the choice of a kernel goes by. A MIG slice has its own."""

    is_hopper: bool
    sms: int
    shared_bytes: int
    """The most that one program may have."""


@functools.cache
def _properties() -> Any:
    return torch.cuda.get_device_properties()


def is_hopper() -> bool:
    return bool(_properties().major == 9)


def has_pdl() -> bool:
    return bool(_properties().major >= 9)


def hardware() -> Hardware:
    gpu = _properties()
    return Hardware(is_hopper(), gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
