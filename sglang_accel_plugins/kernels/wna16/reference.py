"""Low-bit weights in gemlite's layout, and their GEMM in plain PyTorch."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from sglang_accel_plugins.kernels.norm_act.reference import FP8, FP8_MAX, MIN_SCALE

WORD_TYPES = {8: torch.uint8, 16: torch.int16, 32: torch.int32}
# Rows of `words` and `affine` must start on 16-byte boundaries, even with one-byte words.
N_MULTIPLE = 16
K_MULTIPLE = 32  # The least that the `mma` kernel takes at a time.
FP8_UNIT = 256
_MANTISSA = (1 << 23) - 1  # of fp32
_REFERENCE_SLAB = 1 << 24  # weights that the reference dequantizes at a time


@dataclass(frozen=True)
class PackedWeight:
    """A matrix from K inputs to N outputs: weight = value * scale + offset.

    For the matrices of all experts, each tensor has one more axis in front.
    """

    words: torch.Tensor
    """[K * bits / packing, N]. Consecutive inputs share a word, low bits first."""
    affine: torch.Tensor
    """[groups, N, 2]: the scale and offset of each group of consecutive inputs."""
    bits: int
    kind: str = "plain"
    """A code's value: "plain" is the number itself, and "centered" has half its range taken off.
    "fp8" is e4m3 divided by FP8_UNIT, which keeps small scales out of fp16's subnormal range.
    "zero" has a whole zero point in place of the offset: weight = (code - zero) * scale. As an
    offset, it would be rounded."""
    gated: bool = False
    """Whether gate and up columns are interleaved. The GEMM then returns SiLU(gate) * up."""
    activations: str = "16-bit"
    """With "fp8", kernels take `fp8_tokens`, and round the weights to FP8 too."""
    fp8_scales: torch.Tensor | None = None
    """[N]: the scales for that rounding."""
    order: torch.Tensor | None = None
    """[K]: for act-order, the input that each row of the weight meets. Operators gather those."""

    @property
    def in_fp8(self) -> bool:
        return self.activations == "fp8"

    @property
    def packing(self) -> int:
        return self.words.element_size() * 8

    @property
    def n(self) -> int:
        return self.words.shape[-1]

    @property
    def result_n(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def k(self) -> int:
        return self.words.shape[-2] * self.packing // self.bits

    @property
    def group(self) -> int:
        return self.k // self.affine.shape[-3]

    @property
    def kernel_group(self) -> int:
        """`group` as a compile-time constant: one value serves per-row weights of any K."""
        return self.group if self.affine.shape[-3] > 1 else 1 << 30

    @property
    def tensors(self) -> list[torch.Tensor]:
        parts = (self.words, self.affine, self.fp8_scales, self.order)
        return [each for each in parts if each is not None]

    def of_expert(self, expert: int) -> "PackedWeight":
        scales, order = (t if t is None else t[expert] for t in (self.fp8_scales, self.order))
        words, affine = self.words[expert], self.affine[expert]
        return replace(self, words=words, affine=affine, fp8_scales=scales, order=order)

    def clone(self) -> "PackedWeight":
        return replace(self, words=self.words.clone(), affine=self.affine.clone())

    def new_result(self, m: int) -> torch.Tensor:
        return self.affine.new_empty((m, self.result_n))


def pack(codes: torch.Tensor, bits: int, packing: int) -> torch.Tensor:
    """Turn [N, K] codes into the `words` of a `PackedWeight`."""
    shifts = torch.arange(0, packing, bits, dtype=torch.int32, device=codes.device)
    fields = codes.int().reshape(*codes.shape[:-1], -1, len(shifts)) << shifts
    return fields.sum(-1).to(WORD_TYPES[packing]).mT.contiguous()


def _values(codes: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    if weight.kind == "fp8":
        return codes.to(torch.uint8).view(FP8).float().div_(FP8_UNIT)
    return codes.float().sub_(1 << weight.bits - 1) if weight.kind == "centered" else codes.float()


def _scales_and_offsets(affine: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """In fp32, which holds a 16-bit scale times a zero point exactly."""
    scale, offset = affine.float().unbind(-1)
    return scale, -offset * scale if kind == "zero" else offset


def fit_fp8_scales(weight: PackedWeight, columns: torch.Tensor | slice) -> torch.Tensor:
    """For each column, the smallest power of two that brings all its possible weights into FP8.

    Dividing by a power of two is exact, so every kernel rounds a weight to the same FP8 value.
    """
    scale, offset = _scales_and_offsets(weight.affine[..., None, columns, :], weight.kind)
    ends = _values(torch.tensor([0, (1 << weight.bits) - 1], device=scale.device), weight)
    largest = (ends[:, None] * scale + offset).abs().amax((-3, -2))
    bits = (largest / FP8_MAX).clamp(min=MIN_SCALE).view(torch.int32)
    return ((bits + _MANTISSA) & ~_MANTISSA).view(torch.float32)


def dequantize(weight: PackedWeight, columns: slice = slice(None)) -> torch.Tensor:
    """The [K, N] matrix that `weight` stands for, in the type of its scales."""
    words = weight.words[:, None, columns]
    shifts = torch.arange(0, weight.packing, weight.bits, dtype=words.dtype, device=words.device)
    codes = (words >> shifts[:, None]).bitwise_and_((1 << weight.bits) - 1)
    scale, offset = _scales_and_offsets(weight.affine[:, None, columns], weight.kind)
    grouped = _values(codes.reshape(len(scale), weight.group, -1), weight)
    values = grouped.mul_(scale.contiguous()).add_(offset.contiguous())
    if weight.in_fp8:  # By way of fp16, in which the kernels dequantize.
        assert weight.fp8_scales is not None
        scales = weight.fp8_scales[columns]
        values = values.div_(scales).half().to(FP8).float().mul_(scales)
    return values.flatten(0, 1).to(weight.affine.dtype)


def in_order(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    return x if weight.order is None else x[:, weight.order]


def reference_gemm(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What every kernel is held to: the dequantized weights, multiplied in fp32."""
    step = max(1, _REFERENCE_SLAB // weight.k)
    slabs = (dequantize(weight, slice(at, at + step)) for at in range(0, weight.n, step))
    out = torch.cat([x.float() @ slab.float() for slab in slabs], dim=-1)
    out = out if bias is None else out + bias
    return (F.silu(out[..., ::2]) * out[..., 1::2] if weight.gated else out).to(x.dtype)
