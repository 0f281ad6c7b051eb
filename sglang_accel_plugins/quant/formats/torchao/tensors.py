"""Join the tensors in which torchao saves a weight, and undo their packing."""

import copy
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors import safe_open

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.errors import explain
from sglang_accel_plugins.quant.formats.base import SavedWeight, Tensors, Weights
from sglang_accel_plugins.quant.formats.torchao import objects
from sglang_accel_plugins.quant.formats.torchao.config import PICKLED, SERVED
from sglang_accel_plugins.quant.matrix import CODE_TYPES, QuantizedMatrix
from sglang_accel_plugins.utils.reading import parse_json

_PART = re.compile(
    r"(.+)\._(weight|bias|(?<=experts\._)(?:gate_up|up|down)_proj)_(\w+)|.+\._\w+_qdata"
)
_NUMBERED = re.compile(r"block_sparse_moe|^model\..*feed_forward")
"""Where experts' matrices have Mixtral's names. Llama 4's layers are below `language_model`."""
_TILES = "Int4TilePackedTo4dTensor"
_PARTS = {
    _TILES: {"qdata", "scale_and_zero"},
    "Int4Tensor": {"qdata", "scale", "zero_point"},
    "Int8Tensor": {"qdata", "scale"},
    "Float8Tensor": {"qdata", "scale"},
}


class TorchaoWeight(SavedWeight):
    def __init__(self, name: str, header: str) -> None:
        try:
            saved = parse_json(header)
            super().__init__(name, objects.of_tensor(saved))
            self._type = saved["_type"]
            self.expected = set(saved["_tensor_data_names"])
            optional = {"zero_point"} if self._type == "Int8Tensor" else set()
            if odd := (self.expected - optional) ^ _PARTS[self._type]:
                raise objects.OtherFormat(f"{self._type} with other parts ({min(odd)})")
            self._sizes = [int(size) for size in saved["_data"].get("shape", ())]
        except objects.OtherFormat as error:
            raise AccelError(f"The format of {name} is {error}. {SERVED}.") from None
        except objects.MALFORMED as error:
            cause = explain(error)
            raise AccelError(
                f"The checkpoint's metadata for {name} is malformed ({cause})."
            ) from None

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        sizes = self._sizes or list(self.parts["qdata"].shape)
        if len(sizes) != 2 or min(sizes) < 1:
            raise AccelError(f"{self.name} has the shape {sizes}. The plugin reads only matrices.")
        return sizes[0], sizes[1]

    def of_experts(self) -> Iterator["TorchaoWeight"]:
        """Split the one tensor in which transformers keeps a projection of all experts."""
        module, _, projection = self.name.rpartition(".")
        parts, in_pairs = dict(self.parts), self._type == "Int4Tensor"
        if self._type == _TILES or any(part.dim() != 3 for part in parts.values()):
            raise AccelError(f"{self.name} is not a {self.scheme} matrix for each expert.")
        if not in_pairs and parts["scale"].shape[2] > 1:  # Llama 4 has its outputs last.
            parts = {name: part.mT for name, part in parts.items()}
        count, names = len(parts["qdata"]), [f"{n}_proj" for n in projection.split("_")[:-1]]
        if _NUMBERED.search(module):
            names = ["w1", "w3"] if len(names) == 2 else ["w2"]
        for expert, (place, name) in itertools.product(range(count), enumerate(names)):
            one = copy.copy(self)
            one.name, one.parts = f"{module}.{expert}.{name}.weight", {}
            for own, part in parts.items():
                axis = int(in_pairs and own != "qdata")
                pieces = part.expand(count, -1, -1)[expert].chunk(len(names), axis)
                one.parts[own] = pieces[place % len(pieces)]  # One scale may serve all.
            rows, columns = one.parts["qdata"].shape
            one._sizes = [rows, columns * (1 + in_pairs)]
            yield one

    def unpack(self, device: torch.device | None = None) -> QuantizedMatrix:
        parts = {name: part.to(device) for name, part in self.parts.items()}
        readers = {_TILES: self._of_tiles, "Int4Tensor": self._of_pairs}
        return readers.get(self._type, self._of_bytes)(parts)

    def _part(self, parts: dict[str, Any], name: str, dtype: Any, *shapes: tuple[int, ...]) -> Any:
        """A `dtype` of None is any wide float."""
        part = parts[name]
        wide = part.is_floating_point() and part.element_size() > 1
        if part.shape not in shapes or not (part.dtype == dtype if dtype else wide):
            raise AccelError(
                f"The {name} of {self.name} is {part.dtype} of shape {tuple(part.shape)}, where "
                f"{self.scheme} has {dtype or 'floats'} of shape {shapes[0]}."
            )
        return part

    def _of_bytes(self, parts: dict[str, torch.Tensor]) -> QuantizedMatrix:
        if "zero_point" in parts and parts["zero_point"].any():
            raise AccelError(f"The format of {self.name} is asymmetric int8. {SERVED}.")
        codes = self._part(parts, "qdata", CODE_TYPES[self.scheme.codes], self.shape)
        scales = self._part(parts, "scale", None, (len(codes), 1), (1, 1), ())
        return QuantizedMatrix.per_row(codes, scales)

    def _groups(self) -> int:
        groups, rest = divmod(self.shape[1], self.scheme.group or 1)
        if rest:
            raise AccelError(f"{self.name} has {self.shape[1]} columns, which are no whole groups.")
        return groups

    def _of_pairs(self, parts: dict[str, torch.Tensor]) -> QuantizedMatrix:
        """Two signed codes in each byte, the first in its low half."""
        rows, k = self.shape
        pairs = self._part(parts, "qdata", torch.int8, (rows, k // 2))
        names, size = ("scale", "zero_point"), (self._groups(), rows)
        scale, zero = (self._part(parts, name, None, size).T for name in names)
        codes = torch.stack([pairs << 4 >> 4, pairs >> 4], 2).flatten(1)
        return QuantizedMatrix(codes, scale, k // size[0], zero)

    def _of_tiles(self, parts: dict[str, torch.Tensor]) -> QuantizedMatrix:
        """Tiles of 8 by 128 codes, in the order in which NVIDIA's tensor cores take them."""
        rows, k = self.shape
        down, across = -(-rows // 8), -(-k // 1024) * 8
        words = self._part(parts, "qdata", torch.int32, (down, across, 32, 4))
        size = (across * 128 // (self.scheme.group or 1), down * 8, 2)
        affine = self._part(parts, "scale_and_zero", None, size)[: self._groups(), :rows]
        pairs = words.contiguous().view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).view(down, across, 8, 4, 4, 2, 4)
        codes = codes.permute(0, 2, 1, 4, 6, 3, 5).reshape(down * 8, -1)[:rows, :k]
        scale, zero = affine.permute(2, 1, 0)
        return QuantizedMatrix(codes.view(torch.int8) - 8, scale, k // len(affine), zero)


def read(files: Sequence[str], tensors: Tensors) -> Weights:
    """A weight's parts may come from several files. Their headers say what each weight is."""
    headers: dict[str, str] = {}
    for file in files:
        if not file.endswith(".safetensors"):
            raise AccelError(f"Cannot serve the checkpoint with {file}: {PICKLED}.")
        with safe_open(file, "pt") as opened:
            headers |= opened.metadata() or {}
    waiting: dict[str, TorchaoWeight] = {}
    for name, tensor in tensors:
        if not (match := _PART.fullmatch(name)):
            yield name, tensor
            continue
        if not match[1]:
            raise AccelError(f"{name} is quantized, but is no weight, bias or matrix of experts.")
        whole = f"{match[1]}.{match[2]}"
        # transformers renames Mixtral's tensors as it saves them, but not their metadata.
        header = headers.get(whole) or headers.get(whole.replace("block_sparse_moe", "mlp"))
        if header is None:
            raise AccelError(
                f"The checkpoint has {name}, but not torchao's metadata for it. A tool that "
                "rewrote the safetensors files may have dropped it."
            )
        if whole not in waiting:
            waiting[whole] = TorchaoWeight(whole, header)
        weight = waiting[whole]
        # With settings for each module, transformers quantizes biases too. Each is one row.
        is_bias = match[2] == "bias"
        weight.add(match[3], tensor.reshape(1, -1) if is_bias else tensor)
        if weight.parts.keys() >= weight.expected:
            del waiting[whole]
            if match[2].endswith("_proj"):
                yield from ((one.name, one) for one in weight.of_experts())
            else:
                yield whole, weight.decode().flatten() if is_bias else weight
    for whole, weight in waiting.items():
        raise AccelError(
            f"The checkpoint has no {min(weight.expected - weight.parts.keys())} for {whole}. "
            "Check that it is whole."
        )
