"""Join the tensors of a packed weight, check them against the config, and undo their packing.

With P codes in each int32, lowest bits first, and G groups:

    layout          codes      zero points   scales
    gptq, gptq_v2   [K/P, N]   [G, N/P]      [G, N]
    awq             [K, N/P]   [G, N/P]      [G, N]
    pack-quantized  [N, K/P]   [N/P, G]      [N, G]
"""

import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.quant.formats.base import SavedWeight, Tensors, Weights
from sglang_accel_plugins.quant.formats.wna16.rules import Rules, Storage
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme
from sglang_accel_plugins.utils.finite import check_finite

_CLASSIC = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "g_idx": "g_idx"}
_COMPRESSED = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "g_idx": "weight_g_idx",
    "shape": "weight_shape",
}


def _fields(words: torch.Tensor, bits: int, is_interleaved: bool = False) -> torch.Tensor:
    """Each row's codes, in uint8. An AWQ word has its even outputs first, then its odd ones."""
    codes = words.contiguous().flatten().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    if is_interleaved:
        codes = codes.view(-1, 2, 16 // bits).mT
    return codes.reshape(len(words), -1)


class PackedMatrix(SavedWeight):
    def __init__(self, module: str, storage: Storage) -> None:
        super().__init__(f"{module}.weight", storage.scheme)
        self._module, self._storage = module, storage
        self._is_compressed = storage.layout == "pack-quantized"
        self._names = _COMPRESSED if self._is_compressed else _CLASSIC
        self._shape = (0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def missing(self) -> list[str]:
        storage = self._storage
        needed = {"zeros": not storage.symmetric, "g_idx": storage.act_order}
        absent = (own for own in self._names if needed.get(own, True) and own not in self.parts)
        return [self._label(own) for own in absent]

    def without_parts(self) -> "PackedMatrix":
        """A copy that keeps no file mapped."""
        bare = PackedMatrix(self._module, self._storage)
        bare._shape = self._shape
        return bare

    def _label(self, part: str) -> str:
        return f"{self._module}.{self._names[part]}"

    def check(self) -> None:
        """Once it is whole. This reads neither the codes nor the scales."""
        self._shape = self._own_shape()
        self.check_parts()
        self.scheme = Scheme.wna16(self._storage.bits, self._storage.group, self.g_idx is not None)

    def check_parts(self) -> None:
        (n, k), in_word = self._shape, 32 // self._storage.bits
        groups, short_n = -(-k // (self._storage.group or k)), -(-n // in_word)
        if self._is_compressed:
            words = (n, -(-k // in_word))
            shapes = {"codes": words, "scales": (n, groups), "zeros": (short_n, groups)}
        else:
            shapes = {"scales": (groups, n), "zeros": (groups, short_n)}
        for own in filter(self.parts.__contains__, shapes):
            self._expect(own, shapes[own])
        self.g_idx = self._scattered(self.parts["g_idx"]) if "g_idx" in self.parts else None

    def _own_shape(self) -> tuple[int, int]:
        codes, in_word = self.parts["codes"], 32 // self._storage.bits
        if codes.dim() != 2 or not codes.numel() or codes.dtype != torch.int32:
            raise self._fault("codes", "a matrix of torch.int32")
        if self._is_compressed:
            sizes = self.parts["shape"]
            if sizes.shape != (2,) or sizes.min() < 1:
                raise self._fault("shape", "two sizes above zero")
            return int(sizes[0]), int(sizes[1])
        if self._storage.layout == "awq":
            return codes.shape[1] * in_word, len(codes)
        return codes.shape[1], len(codes) * in_word

    def _expect(self, own: str, shape: tuple[int, ...]) -> None:
        part, is_scales = self.parts[own], own == "scales"
        is_wide_float = part.is_floating_point() and part.itemsize > 1
        if part.shape != shape or not (is_wide_float if is_scales else part.dtype == torch.int32):
            kind = "floats" if is_scales else torch.int32
            raise self._fault(own, f"{kind} of shape {shape} for a weight of {self._shape}")

    def _fault(self, own: str, expected: str) -> AccelError:
        part = self.parts[own]
        return AccelError(
            f"{self._label(own)} is {part.dtype} of shape {tuple(part.shape)}, where the config's "
            f"{self._storage.scheme} needs {expected}."
        )

    def _scattered(self, g_idx: torch.Tensor) -> torch.Tensor | None:
        """`g_idx`, checked, unless it leaves each column where it would be anyway."""
        k, name = self._shape[1], self._label("g_idx")
        if g_idx.shape != (k,) or g_idx.is_floating_point():
            raise self._fault("g_idx", f"{k} integers")
        g_idx = g_idx.to("cpu", torch.int64)
        usual = torch.arange(k, device="cpu") // (self._storage.group or k)
        if len(bad := g_idx[(g_idx < 0) | (g_idx > usual[-1])]):
            raise AccelError(f"{name} holds {int(bad[0])}, and the last group is {int(usual[-1])}.")
        if torch.equal(g_idx, usual):
            return None
        if not self._storage.act_order:
            raise AccelError(
                f"{name} reorders the columns, but the config has no act-order for it."
            )
        return g_idx

    def unpack(self, device: torch.device | None = None) -> QuantizedMatrix:
        (n, k), bits, layout = self._shape, self._storage.bits, self._storage.layout
        codes, scales = self.parts["codes"].to(device), self.parts["scales"].to(device)
        check_finite(self._label("scales"), scales, None)  # AutoRound's may be negative.
        if layout == "awq":
            codes = _fields(codes, bits, is_interleaved=True).T.contiguous()
        else:
            codes = _fields(codes if self._is_compressed else codes.T, bits)[:, :k]
        scales = scales if self._is_compressed else scales.T
        if self._storage.symmetric:  # What some writers store for it is off by one.
            zeros = torch.full_like(scales, 1 << bits - 1, dtype=torch.uint8)
        else:
            words = self.parts["zeros"].to(device)
            if layout == "gptq":  # One was taken off each field, with borrows across the word.
                words = words + (0x11111111 if bits == 4 else 0x01010101)
            zeros = _fields(words.T if self._is_compressed else words, bits, layout == "awq").T[:n]
        g_idx = None if self.g_idx is None else self.g_idx.to(codes.device)
        return QuantizedMatrix(codes, scales, self._storage.group or k, zeros=zeros, g_idx=g_idx)


def read(rules: Rules, tensors: Tensors) -> Weights:
    is_compressed = any(own.layout == "pack-quantized" for own in rules.storages)
    parts = {name: own for own, name in (_COMPRESSED if is_compressed else _CLASSIC).items()}
    waiting: dict[str, PackedMatrix] = {}
    done: dict[str, PackedMatrix] = {}
    for name, tensor in tensors:
        module, _, last = name.rpartition(".")
        if (own := parts.get(last)) is None:
            yield name, tensor
        elif module in done:  # A part that its config makes needless.
            late = done[module].without_parts()
            late.add(own, tensor)
            late.check_parts()
        else:
            if module not in waiting:
                waiting[module] = PackedMatrix(module, rules.of_packed(module))
            weight = waiting[module]
            weight.add(own, tensor)
            if not weight.missing():
                weight.check()
                done[module] = waiting.pop(module).without_parts()
                yield weight.name, weight
    for weight in waiting.values():
        raise AccelError(f"The checkpoint has no {weight.missing()[0]}. Check that it is whole.")
