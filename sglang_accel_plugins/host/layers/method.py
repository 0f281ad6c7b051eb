"""The linear method that stands between one of the host's layers and a plugin."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase

from sglang_accel_plugins.layer_types import LinearImplementation, LinearLayer

Offer = Callable[[LinearLayer], LinearImplementation | None]


class PluginMethod(LinearMethodBase):  # type: ignore[misc]
    """Offers its layer to the plugins as soon as the shape is known, before any weight exists.

    Not a subclass of the host's unquantized method: fused paths of the host test for that class
    and then use `layer.weight` themselves.
    """

    implementation: LinearImplementation

    def __init__(self, name: str, host_method: Any, offer: Offer) -> None:
        self._name, self._host_method, self._offer = name, host_method, offer

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shards = tuple(output_partition_sizes)
        nothing = torch.empty(0, dtype=params_dtype)
        described = LinearLayer(
            self._name, input_size_per_partition, shards, params_dtype, nothing.device
        )
        implementation = self._offer(described)
        if implementation is None:
            layer.quant_method = self._host_method
            sizes = (input_size_per_partition, output_partition_sizes, input_size, output_size)
            self._host_method.create_weights(layer, *sizes, params_dtype, **attributes)
            return
        self.described, self.implementation = described, implementation
        # Loaders find the layer by this parameter. It is empty, so that host code that would use
        # its values fails, and does not compute with something that is not the weight.
        layer.weight = torch.nn.Parameter(nothing, requires_grad=False)
        vars(layer.weight).update(attributes, input_dim=1, output_dim=0)

    def hand_back(self, layer: Any) -> None:
        """Make it one of the host's layers again, before it has any weights."""
        layer.quant_method = self._host_method
        layer.weight.data = layer.weight.new_empty((self.described.outputs, self.described.inputs))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.implementation.apply(x, bias)
