"""The linear method that stands between one of the host's layers and a plugin."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch.nn import functional

from sglang_accel_plugins.host import seams
from sglang_accel_plugins.layer_types import (
    LinearImplementation,
    LinearLayer,
    StaticFp8,
    StoredLinear,
)

Offer = Callable[[LinearLayer], LinearImplementation | None]


class _Shards(tuple[torch.Tensor, ...]):
    """In place of a fused result that the model does nothing with but split."""

    def split(self, sizes: list[int], dim: int) -> "_Shards":
        if (sizes, dim) != ([shard.shape[-1] for shard in self], -1):
            raise ValueError(f"The model splits a fused layer into {sizes}, not into its shards.")
        return self


class PluginMethod(LinearMethodBase):  # type: ignore[misc]
    """Leaves its layer an empty `weight`, and has a plugin's implementation compute it.

    Not a subclass of the host's unquantized method: fused paths of the host test for that class
    and then use `layer.weight` themselves.
    """

    implementation: Any
    """A `LinearImplementation`."""

    def __init__(self, name: str, offer: Offer | None = None, fp8_config: Any = None) -> None:
        """Without an `offer`, the layer is a quantized checkpoint's, and gets a `StoredLinear`."""
        self._name, self._offer = name, offer
        self._weight_type = torch.float8_e4m3fn if fp8_config else None
        if fp8_config:  # GLM and DeepSeek read it from the method of any FP8 layer.
            self.quant_config = fp8_config
        self.unquantized: dict[int, torch.Tensor] = {}
        """The shards that a quantized checkpoint has in 16 bits, by their first outputs."""
        self.returns_shards = False
        self.observer: Callable[[torch.Tensor], None] | None = None
        """Sees each input, during calibration."""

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
        # Loaders find the layer by this parameter. It is empty, so that host code that would use
        # its values fails, and does not compute with something that is not the weight.
        nothing = torch.empty(0, dtype=self._weight_type or params_dtype)
        layer.weight = self.placeholder = torch.nn.Parameter(nothing, requires_grad=False)
        vars(layer.weight).update(attributes, input_dim=1, output_dim=0)
        sizes = (input_size_per_partition, tuple(output_partition_sizes))
        self.described = LinearLayer(self._name, *sizes, params_dtype, nothing.device)
        if self._offer:  # At once, since a model's constructor may use a weight that stays.
            self.implementation = self._offer(self.described)
            if self.implementation is None:
                self.hand_back(layer)

    def hand_back(self, layer: Any) -> None:
        """Make it an ordinary 16-bit layer of the host, with the shards that have come."""
        layer.quant_method, own = seams.PLAIN_METHOD.get()(), self.described
        layer.weight.data = layer.weight.new_zeros((own.outputs, own.inputs), dtype=own.dtype)
        for start, shard in self.unquantized.items():
            layer.weight.data[start : start + len(shard)] = shard
        self.unquantized.clear()

    def static_fp8(self) -> StaticFp8 | None:
        linear = self.implementation
        is_whole = isinstance(linear, StoredLinear) and not self.unquantized
        return linear.static_fp8() if is_whole else None

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        shards = self.implementation.apply_shards(x, bias) if self.returns_shards else None
        return self.apply_whole(layer, x, bias) if shards is None else _Shards(shards)

    def apply_whole(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.observer is not None:
            self.observer(x)
        out: torch.Tensor = self.implementation.apply(x, bias)
        for start, shard in self.unquantized.items():
            part = slice(start, start + len(shard))
            out[..., part] = functional.linear(x, shard, None if bias is None else bias[part])
        return out
