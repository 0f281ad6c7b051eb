"""The layers, and which calls the kernels can compute at all.

torch.compile traces `accepts`, so it looks at no address and no row count. `operators` does.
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

# Before this version a gate's row gets one thread block, so a few rows leave the GPU nearly idle.
_FAST_GATE_VERSION, _MIN_GATE_TOKENS = Version("0.7.7"), 256


def _backend(engine: EngineInfo) -> str:
    return "flashinfer" if engine.device == "cuda" else "reference"


class RmsNorm(NormImplementation):
    def __init__(self, layer: NormLayer, engine: EngineInfo) -> None:
        self.width, self.epsilon, self.plus_one = layer.width, layer.epsilon, layer.plus_one
        self.backend, self._dtype, self._device = _backend(engine), engine.dtype, engine.device
        if layer.weight_dtype != engine.dtype:
            # Not left alone: stock would hand that weight to the same kernels.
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
            # Both get overwritten, so no value may have two roles.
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
        # At other widths and addresses, SGLang's kernel would not get whole vectors.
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
