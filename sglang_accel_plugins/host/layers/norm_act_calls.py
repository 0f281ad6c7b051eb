"""Have one of the host's norms or activations call a plugin's implementation.

The module keeps its class, since SGLang checks the exact class before some of its fusions.
"""

from typing import Any

import torch

from sglang_accel_plugins.layer_types import GateImplementation, NormImplementation


class _Call:
    module: Any
    forward: Any

    def install(self) -> None:
        self.module._forward_method = self.forward
        # Under torch.compile the host switches to its PyTorch code, unless this returns None.
        self.module._torch_compile_forward = lambda num_tokens: None


class NormCall(_Call):
    def __init__(self, module: Any, implementation: NormImplementation) -> None:
        self.module, self.implementation = module, implementation

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None = None,
        post_residual_addition: torch.Tensor | None = None,
        quant_linear: Any = None,  # For fused FP8 quantization. `forward_native` ignores it too.
    ) -> Any:
        weight = self.module.weight
        if residual is None:
            if not self.implementation.accepts(x, None, weight):
                return self.module.forward_native(x)
            return self.implementation.apply(x.reshape(-1, len(weight)), weight).view(x.shape)
        if post_residual_addition is not None:
            residual = residual + post_residual_addition  # First, as on the host's GPU path.
        if not self.implementation.accepts(x, residual, weight):
            return self.module.forward_native(x, residual)
        if x.dim() == 2:
            self.implementation.add_and_apply(x, residual, weight)
            return x, residual
        rows = [tensor.contiguous().view(-1, len(weight)) for tensor in (x, residual)]
        self.implementation.add_and_apply(rows[0], rows[1], weight)
        return rows[0].view(x.shape), rows[1].view(x.shape)


class GateCall(_Call):
    def __init__(self, module: Any, implementation: GateImplementation) -> None:
        self.module, self.implementation = module, implementation

    def forward(self, x: torch.Tensor) -> Any:
        if not self.implementation.accepts(x):
            return self.module.forward_native(x)
        if not torch.compiler.is_compiling() and self.implementation.yields(x):
            return self.module.forward_cuda(x)
        return self.implementation.apply(x)
