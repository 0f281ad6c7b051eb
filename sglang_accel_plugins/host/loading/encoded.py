"""Weights that a plugin has read, on their way through the model's loader, which takes tensors.

Where the host has built a 16-bit model, each is a tensor that decodes itself when it is used. Where
it has built an FP8 model, each is its codes. Either way, the host's layers get the right values.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from sglang_accel_plugins.layer_types import EncodedWeight


class EncodedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    encoded: EncodedWeight
    on_decode: Callable[[], object]

    @staticmethod
    def __new__(
        cls: Any, weight: EncodedWeight, dtype: torch.dtype, on_decode: Callable[[], object]
    ) -> Any:
        tensor = cls._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device="cpu")
        tensor.encoded, tensor.on_decode = weight, on_decode
        return tensor

    def _decode(self, device: torch.device | str = "cpu") -> torch.Tensor:
        self.on_decode()
        return self.encoded.decode().to(self.dtype).to(device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._decode, (args, kwargs or {}))
        return function(*args, **kwargs)


def values(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Decode it once, and spare what is decoded on a GPU the way back through the CPU."""
    return tensor._decode(device) if isinstance(tensor, EncodedTensor) else tensor


def carry(
    weights: Iterable[tuple[str, torch.Tensor | EncodedWeight]],
    dtype: torch.dtype,
    decoded: set[str],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Put a tensor in the place of each encoded weight. `decoded` collects those that get used."""
    for name, weight in weights:
        if not isinstance(weight, EncodedWeight):
            yield name, weight
            continue
        if weight.as_stored is None:
            tensor: torch.Tensor = EncodedTensor(
                weight, dtype, functools.partial(decoded.add, name)
            )
        else:
            tensor = weight.as_stored.detach()  # Another object, to avoid a reference cycle.
            vars(tensor)["encoded"] = weight
        yield name, tensor
