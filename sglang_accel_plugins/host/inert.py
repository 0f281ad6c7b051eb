"""Tensors that go through a model's loader without being written anywhere."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class Inert(torch.Tensor):
    """What is computed from one is inert too. Writing it to a real tensor only checks the sizes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    actual: torch.Tensor

    @staticmethod
    def __new__(cls: Any, real: torch.Tensor) -> Any:
        place = {"strides": real.stride(), "dtype": real.dtype, "device": real.device}
        tensor = cls._make_wrapper_subclass(cls, real.shape, **place)
        tensor.actual = real
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (args, kwargs or {})
        if function._schema.is_mutable:
            target = given[1].get("out", args[0])
            args, kwargs = tree_map_only(torch.Tensor, _without_values, given)
            function(*args, **kwargs)
            return target
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.actual, given)
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
