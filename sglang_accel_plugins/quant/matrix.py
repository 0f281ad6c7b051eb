"""The one form in which formats and quantizers hand a weight to a layer."""

from dataclasses import dataclass, replace

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.kernels.layout import pad_last
from sglang_accel_plugins.utils.finite import is_finite

CODE_TYPES = {"uint": torch.uint8, "int": torch.int8, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight = (code - zero) * scale + offset, where column k is in group k // `group`."""

    codes: torch.Tensor
    """[N, K], one in each byte."""
    scales: torch.Tensor
    group: int
    offsets: torch.Tensor | None = None
    input_scale: float | None = None
    """For static activations. An update may leave it out."""
    zeros: torch.Tensor | None = None
    """Whole zero points in uint8. A matrix has either these or offsets."""
    g_idx: torch.Tensor | None = None
    """[K]: for act-order, the group that each column is in instead."""
    order: torch.Tensor | None = None
    """[K]: for a part that `act_order.cut` has sorted, the input that each column meets."""

    @classmethod
    def per_row(cls, codes: torch.Tensor, scales: torch.Tensor) -> "QuantizedMatrix":
        """From 8-bit codes with one scale in all, or one for each row."""
        scales = scales.float().reshape(-1, 1).expand(len(codes), 1)
        # For a row of zeros, torchao's FP8 has the scale 0 and codes of 0 / 0.
        codes = codes.view(torch.int8).masked_fill(scales == 0, 0).view(codes.dtype)
        return cls(codes, scales, codes.shape[1])

    def dequantize(self) -> torch.Tensor:
        """In fp32."""
        k, groups = self.codes.shape[1], self.scales.shape[1]
        if self.g_idx is not None:
            assert self.zeros is not None
            return (self.codes.float() - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx]
        values = pad_last(self.codes.float(), groups * self.group).reshape(-1, groups, self.group)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values *= self.scales[..., None]
        if self.offsets is not None:
            values += self.offsets[..., None]
        return values.flatten(1)[:, :k]

    def cut(
        self, rows: torch.Tensor, first: int, k: int, group: int, device: torch.device
    ) -> "QuantizedMatrix":
        """A rank's part: `k` columns from `first` on, padded with zero codes if need be.

        Each of its groups has to lie within one of ours.
        """
        # A slice reads no more of a memory-mapped file than it needs, and copies nothing.
        taken = slice(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows
        codes = self.codes.view(torch.int8)[taken, first : first + k].to(device)
        starts = torch.arange(first, first + k, group, device=self.scales.device)
        groups = starts.clamp(max=self.codes.shape[1] - 1) // self.group
        return replace(
            self,
            codes=pad_last(codes, k).view(self.codes.dtype),
            scales=self.scales[taken][:, groups].to(device),
            group=group,
            offsets=None if self.offsets is None else self.offsets[taken][:, groups].to(device),
            zeros=None if self.zeros is None else self.zeros[taken][:, groups].to(device),
        )

    def checked(self, name: str) -> "QuantizedMatrix":
        parts = (self.codes, self.scales, self.offsets)
        if not all(is_finite(part) for part in parts if part is not None):
            raise AccelError(f"{name} holds NaN or infinite values.")
        return self
