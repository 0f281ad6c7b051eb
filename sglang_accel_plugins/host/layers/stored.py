"""The linear method for a layer that the checkpoint holds already quantized."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch.nn import functional

from sglang_accel_plugins.host import seams
from sglang_accel_plugins.layer_types import LinearLayer, StaticFp8, StoredLinear


class _Shards(tuple[torch.Tensor, ...]):
    """Stands for a fused result that the model does nothing with but split."""

    def split(self, sizes: list[int], dim: int) -> "_Shards":
        if (sizes, dim) != ([shard.shape[-1] for shard in self], -1):
            raise ValueError(f"The model splits a fused layer into {sizes}, not into its shards.")
        return self


class StoredMethod(LinearMethodBase):  # type: ignore[misc]
    """Leaves its layer an empty `weight`. `Intake` gives it an implementation, and fills that."""

    implementation: StoredLinear

    def __init__(self, quant_config: Any = None) -> None:
        """With the host's FP8 config, its code is told that the weight is FP8, and else 16-bit."""
        self._stored_type = torch.float8_e4m3fn if quant_config else None
        if quant_config:  # GLM and DeepSeek read it from the method of any FP8 layer.
            self.quant_config = quant_config
        self.unquantized: dict[int, torch.Tensor] = {}
        """Shards that came in 16 bits, by their first output."""
        self.is_only_split = False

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
        self._sizes = (input_size_per_partition, output_partition_sizes, input_size, output_size)
        self._dtype = params_dtype
        nothing = torch.empty(0, dtype=self._stored_type or params_dtype)
        layer.weight = self.placeholder = torch.nn.Parameter(nothing, requires_grad=False)
        vars(layer.weight).update(attributes, input_dim=1, output_dim=0)

    def describe(self, name: str) -> LinearLayer:
        self.name = name
        inputs, shards = self._sizes[:2]
        return LinearLayer(name, inputs, tuple(shards), self._dtype, self.placeholder.device)

    def hand_back(self, layer: Any, weight_loader: Any) -> None:
        """Make it an ordinary 16-bit layer of the host, with the shards that have come."""
        layer.quant_method = seams.PLAIN_METHOD.get()()
        with self.placeholder.device:
            layer.quant_method.create_weights(
                layer, *self._sizes, self._dtype, weight_loader=weight_loader
            )
        layer.weight.data.zero_()
        for start, shard in self.unquantized.items():
            layer.weight.data[start : start + len(shard)] = shard
        self.unquantized.clear()
        layer.quant_method.process_weights_after_loading(layer)

    def static_fp8(self) -> StaticFp8 | None:
        return None if self.unquantized else self.implementation.static_fp8()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if self.is_only_split and (shards := self.implementation.apply_shards(x, bias)) is not None:
            return _Shards(shards)
        return self.apply_whole(layer, x, bias)

    def apply_whole(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = self.implementation.apply(x, bias)
        for start, shard in self.unquantized.items():
            part = slice(start, start + len(shard))
            out[..., part] = functional.linear(x, shard, None if bias is None else bias[part])
        return out
