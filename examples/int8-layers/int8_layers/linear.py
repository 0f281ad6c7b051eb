import torch

from sglang_accel_plugins import LinearImplementation, LinearLayer


class Int8Linear(LinearImplementation):
    backend = "torch"

    def __init__(self, layer: LinearLayer) -> None:
        self.codes = torch.zeros(layer.outputs, layer.inputs, dtype=torch.int8, device=layer.device)
        self.scales = torch.zeros(layer.outputs, 1, dtype=layer.dtype, device=layer.device)
        self.stored_bytes = self.codes.nbytes + self.scales.nbytes
        self.scratch_bytes = self.codes.numel() * layer.dtype.itemsize

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        rows = slice(first_output, first_output + len(weight))
        scales = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        self.codes[rows], self.scales[rows] = (weight / scales).round(), scales

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.codes * self.scales, bias)
