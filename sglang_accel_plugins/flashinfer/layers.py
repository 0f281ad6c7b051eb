"""The norm and activation layers, and which calls their kernels support.

torch.compile traces `accepts`, so checks of addresses and token counts are left to `operators`.
"""

import torch
from packaging.version import Version

from sglang_accel_plugins import (
    EngineInfo,
    GateImplementation,
    GateLayer,
    NormImplementation,
    NormLayer,
)
from sglang_accel_plugins.flashinfer import operators  # noqa: F401  # Registers them.
from sglang_accel_plugins.utils.versions import installed_version

# Older activation kernels use one thread block per token, so small batches leave most SMs idle.
_FAST_GATE_VERSION, _MIN_GATE_TOKENS = Version("0.7.7"), 256


def _backend(engine: EngineInfo) -> str:
    return "flashinfer" if engine.device == "cuda" else "reference"


class RmsNorm(NormImplementation):
    def __init__(self, layer: NormLayer, engine: EngineInfo) -> None:
        self.width, self.epsilon, self.plus_one = layer.width, layer.epsilon, layer.plus_one
        self.backend, self._dtype, self._device = _backend(engine), engine.dtype, engine.device
        if layer.weight_dtype != engine.dtype:
            # Still taken, since stock SGLang would pass this weight to the same kernels.
            self.backend = "reference"
            self.note = "a weight of another type, so on SGLang's PyTorch code"

    def accepts(self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor) -> bool:
        if not (
            x.dtype == weight.dtype == self._dtype
            and x.device.type == self._device
            and x.shape[-1] == self.width
        ):
            return False
        return residual is None or (
            (residual.dtype, residual.shape) == (x.dtype, x.shape)
            # Both are written in place, so they must not alias or be broadcast.
            and residual is not x
            and 0 not in (*x.stride(), *residual.stride())
        )

    def apply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = torch.ops.sglang_accel.flashinfer_norm(
            x, weight, self.epsilon, self.plus_one
        )
        return result

    def add_and_apply(self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> None:
        torch.ops.sglang_accel.flashinfer_add_norm(x, residual, weight, self.epsilon, self.plus_one)


class Gate(GateImplementation):
    def __init__(self, layer: GateLayer, engine: EngineInfo) -> None:
        self.function = layer.function
        self.backend, self._dtype, self._device = _backend(engine), engine.dtype, engine.device
        self._min_tokens = 0
        version = installed_version("flashinfer-python")
        if engine.device == "cuda" and version and Version(version) < _FAST_GATE_VERSION:
            self._min_tokens = _MIN_GATE_TOKENS
            self.note = f"SGLang's faster kernel under {_MIN_GATE_TOKENS} rows"

    def yields(self, x: torch.Tensor) -> bool:
        width = x.shape[-1]
        # SGLang's kernel uses vector loads, which need an aligned width and address.
        return (
            0 < x.numel() < self._min_tokens * width
            and x.is_contiguous()
            and width % 32 == x.data_ptr() % 32 == 0
        )

    def accepts(self, x: torch.Tensor) -> bool:
        return x.dtype == self._dtype and x.device.type == self._device and x.shape[-1] % 2 == 0

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = torch.ops.sglang_accel.flashinfer_gate(x, self.function)
        return result
