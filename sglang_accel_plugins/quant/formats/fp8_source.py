"""An FP8 checkpoint as the source for 4 bits: SGLang's `fp8`, compressed-tensors' or ModelOpt's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang_accel_plugins import AccelError, Checkpoint, EncodedWeight, ModelFiles
from sglang_accel_plugins.quant.formats import modelopt
from sglang_accel_plugins.quant.formats.base import Tensors
from sglang_accel_plugins.quant.formats.config import Section, quantization_config
from sglang_accel_plugins.quant.formats.wna16 import compressed
from sglang_accel_plugins.quant.formats.wna16.rules import NotServed

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

Block = tuple[int, int] | None
_SCALES = ("_scale_inv", "_weight_scale", "_scale")
"""What follows a weight's name in its scale's. All of them multiply."""
_OF_ACTIVATIONS = ("input_scale", "activation_scale", "output_scale", ".q_scale", ".prob_scale")
_OTHER_EXPERTS = ("routed_experts_quant_method", "store_dtype", "expert_dtype")


def is_source(checkpoint: Checkpoint) -> bool:
    """By what `inspect` says of it."""
    return checkpoint.algorithm in modelopt.ALGORITHMS


def describe(files: ModelFiles) -> Checkpoint | None:
    """Its `details` are the rows and columns that share a scale, where the config names those."""
    if (own := modelopt.describe(files)) and not own.not_served:
        size = own.group_size
        return Checkpoint(own.method, own.algorithm, details=size and (size, size))
    config = quantization_config(files) or quantization_config(files, "compression_config")
    method = str(config and config.text("quant_method")).lower()
    if config and method == "fp8":
        for key in _OTHER_EXPERTS:
            if (kind := (config.text(key) or "fp8").lower()) != "fp8":
                raise AccelError(f"This checkpoint's {key} is {kind}. Only FP8 is quantized again.")
        return Checkpoint(method, "FP8", details=_block(config))
    if config and method == compressed.METHOD:
        try:
            parsed = compressed.parse(config)
        except NotServed as error:
            raise AccelError(f"Cannot quantize this checkpoint again: {error}.") from None
        if compressed.is_fp8(parsed):
            groups = [own.weights for own in parsed.config_groups.values() if own.weights]
            blocks = (tuple(own.block_structure) for own in groups if own.block_structure)
            return Checkpoint(method, "FP8", details=next(blocks, None))
    return None


def _block(config: Section) -> Block:
    if (sizes := config.get("weight_block_size", list, "two sizes")) is None:
        return None
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise config.fault("weight_block_size", "two sizes")
    return sizes[0], sizes[1]


class ScaledCodes(EncodedWeight):
    """It is decoded when a layer takes it, so a rank never touches another's experts."""

    def __init__(
        self, codes: torch.Tensor, scale: torch.Tensor, label: str, block: Block, on: torch.device
    ) -> None:
        self._codes, self._scale, self._label = codes, scale, label
        self._block, self._device = block or (1, 1), on

    @property
    def shape(self) -> tuple[int, int]:
        return self._codes.shape[0], self._codes.shape[1]

    def decode(self) -> torch.Tensor:
        scale = self._scale.to(self._device)
        if not scale.is_floating_point():
            raise AccelError(f"{self._label} is {scale.dtype}, and a scale of FP8 is a float.")
        if scale.dim() != 2:  # One for all or for each row, or ModelOpt's [N/128, 1, K/128, 1].
            scale = scale.reshape(len(scale) if scale.dim() else 1, -1)
        scale = scale.float()
        if len(bad := scale[~(scale.isfinite() & (scale >= 0))]):
            raise AccelError(f"{self._label} holds {float(bad[0])}, which is no scale.")
        for axis, (size, block) in enumerate(zip(self.shape, self._block, strict=True)):
            if scale.shape[axis] in (1, size):
                continue
            if scale.shape[axis] != -(-size // block):
                raise AccelError(
                    f"{self._label} has the shape {tuple(self._scale.shape)}, which does not fit "
                    f"a weight of {self.shape} in the config's blocks of {self._block}."
                )
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, size)
        return self._codes.to(self._device).float().mul_(scale)


def read(
    source: Checkpoint, tensors: Tensors, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, torch.Tensor | EncodedWeight]]:
    import torch

    if source.method == modelopt.METHOD and source.algorithm != modelopt.STATIC:
        tensors = modelopt.by_expert(tensors)
    codes: dict[str, torch.Tensor] = {}
    scales: dict[str, tuple[str, torch.Tensor]] = {}
    plain: set[str] = set()
    for name, tensor in tensors:
        if name.endswith(_OF_ACTIVATIONS):
            continue
        # The loaders that read straight to the GPU use their memory again.
        if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) and tensor.dim() in (2, 3):
            weight = name
            codes[weight] = tensor.clone() if tensor.is_cuda else tensor
        elif weight := _scaled_by(name):
            scales[weight] = name, tensor.clone()
        else:
            plain.add(name)
            yield name, tensor
        if weight in codes and weight in scales:
            own, (label, scale) = codes.pop(weight), scales.pop(weight)
            if own.dim() == 2:
                yield weight, ScaledCodes(own, scale, label, source.details, device)
            else:
                yield weight, _all_experts(own, scale, label, source.details, device, dtype)
    for weight in codes:
        raise AccelError(f"The checkpoint has no scale for {weight}, which is in FP8.")
    for weight, (label, _) in scales.items():
        fate = (
            "is not in FP8. It may have been cast without it" if weight in plain else "is missing"
        )
        raise AccelError(f"The checkpoint has {label}, but {weight} {fate}.")


def _scaled_by(name: str) -> str:
    """The weight whose scale this is, if it is one. Models have other tensors named `*_scale`."""
    stems = (name.removesuffix(end) for end in _SCALES if name.endswith(end))
    return next((own for own in stems if own.endswith((".weight", "_proj"))), "")


def _all_experts(
    codes: torch.Tensor,
    scale: torch.Tensor,
    label: str,
    block: Block,
    device: torch.device,
    dtype: torch.dtype,
) -> torch.Tensor:
    """One tensor with a matrix for each expert, which models' loaders take apart themselves."""
    if scale.numel() == 1:
        scale = scale.reshape(1).expand(len(codes))
    if len(scale) != len(codes):
        raise AccelError(f"{label} has scales for {len(scale)} experts, and not {len(codes)}.")
    values = codes.new_empty(codes.shape, dtype=dtype, device="cpu")
    for into, *pair in zip(values, codes, scale, strict=True):
        into.copy_(ScaledCodes(pair[0], pair[1], label, block, device).decode().to(dtype))
    return values
