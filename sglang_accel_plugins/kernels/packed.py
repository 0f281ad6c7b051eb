"""Low-bit weights in gemlite's layout, and the plain PyTorch reference for their product."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

WORD_TYPES = {8: torch.uint8, 16: torch.int16, 32: torch.int32}
# Rows of `words` and `affine` must start on 16-byte boundaries, even with one-byte words.
WIDTH_MULTIPLE = 16
FP8_UNIT = 256
_REFERENCE_SLAB = 1 << 24  # weights that the reference unpacks at a time


def depth_multiple(bits: int) -> int:
    """The fused kernel takes at least 32 inputs, and four 32-bit words, at a time."""
    return max(32, 128 // bits)


@dataclass(frozen=True)
class PackedWeight:
    """A matrix from `depth` inputs to `width` outputs: weight = value * scale + offset."""

    words: torch.Tensor
    """[depth * bits / packing, width]. Consecutive inputs share a word, low bits first."""
    affine: torch.Tensor
    """[groups, width, 2]: the scale and offset of each group of consecutive inputs."""
    bits: int
    kind: str = "plain"
    """A code's value: "plain" is the number itself, and "centered" has half its range taken off.
    "fp8" is e4m3 divided by FP8_UNIT, which keeps small scales out of fp16's subnormal range."""

    @property
    def packing(self) -> int:
        return self.words.element_size() * 8

    @property
    def width(self) -> int:
        return self.words.shape[1]

    @property
    def depth(self) -> int:
        return self.words.shape[0] * self.packing // self.bits

    @property
    def group(self) -> int:
        return self.depth // self.affine.shape[0]

    @property
    def kernel_group(self) -> int:
        """`group` as a compile-time constant: one value serves per-row weights of any depth."""
        return self.group if self.affine.shape[0] > 1 else 1 << 30

    def clone(self) -> "PackedWeight":
        return PackedWeight(self.words.clone(), self.affine.clone(), self.bits, self.kind)


def pack(codes: torch.Tensor, bits: int, packing: int) -> torch.Tensor:
    """Turn [width, depth] codes into the `words` of a `PackedWeight`."""
    shifts = torch.arange(0, packing, bits, dtype=torch.int32, device=codes.device)
    fields = codes.int().reshape(len(codes), -1, len(shifts)) << shifts
    return fields.sum(2).to(WORD_TYPES[packing]).T.contiguous()


def _values(codes: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    if weight.kind == "fp8":
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float().div_(FP8_UNIT)
    return codes.float().sub_(1 << weight.bits - 1) if weight.kind == "centered" else codes.float()


def dequantize(weight: PackedWeight, columns: slice = slice(None)) -> torch.Tensor:
    """The [depth, width] matrix that `weight` stands for, in the type of its scales."""
    words = weight.words[:, None, columns]
    shifts = torch.arange(0, weight.packing, weight.bits, dtype=words.dtype, device=words.device)
    codes = (words >> shifts[:, None]).bitwise_and_((1 << weight.bits) - 1)
    scale, offset = weight.affine[:, None, columns].float().unbind(-1)
    grouped = _values(codes.reshape(len(scale), weight.group, -1), weight)
    values = grouped.mul_(scale.contiguous()).add_(offset.contiguous())
    return values.flatten(0, 1).to(weight.affine.dtype)


def reference_product(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What every kernel is held to: the unpacked weights, multiplied in fp32."""
    step = max(1, _REFERENCE_SLAB // weight.depth)
    slabs = (dequantize(weight, slice(at, at + step)) for at in range(0, weight.width, step))
    out = torch.cat([x.float() @ slab.float() for slab in slabs], dim=-1)
    return (out if bias is None else out + bias).to(x.dtype)


def pad_last(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Append zeros along the last axis, up to `size`."""
    missing = size - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor
