"""The method that stands between one of the host's layers of experts and a plugin."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

from sglang_accel_plugins.expert_types import ExpertsImplementation, ExpertsLayer, Routed

WEIGHTS = ("w13_weight", "w2_weight")


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """It has no runner, so the host hands it plain top-k results, with this rank's ids."""

    def __init__(self, described: ExpertsLayer, implementation: ExpertsImplementation) -> None:
        self.described, self.implementation = described, implementation
        self.observer: Callable[[Routed], None] | None = None
        """Sees each input, during calibration."""

    def create_weights(self, layer: Any, weight_loader: Any) -> None:
        """The weights are empty, as a linear layer's are. Biases stay the host's."""
        own = self.described
        tensors = {name: torch.empty(0, dtype=own.dtype) for name in WEIGHTS}
        if own.has_bias:
            for name, width in zip(WEIGHTS, (2 * own.intermediate, own.hidden), strict=True):
                tensors[f"{name}_bias"] = torch.zeros(own.experts, width, dtype=torch.float32)
        for name, tensor in tensors.items():
            setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
            getattr(layer, name).weight_loader = weight_loader

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        chosen = dispatch_output.topk_output
        biases = (layer.w13_weight_bias, layer.w2_weight_bias) if self.described.has_bias else ()
        routed = Routed(
            dispatch_output.hidden_states, chosen.topk_ids, chosen.topk_weights, *biases
        )
        if self.observer is not None:
            self.observer(routed)
        return StandardCombineInput(hidden_states=self.implementation.apply(routed))
