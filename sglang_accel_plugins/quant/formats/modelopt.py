"""ModelOpt's FP8 checkpoints.

They have two descriptions, either of which may be missing. `hf_quant_config.json` is the older.
Newer exports repeat it in `config.json`, in other words.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sglang_accel_plugins import AccelError, Checkpoint, ModelFiles
from sglang_accel_plugins.quant.formats.base import Format, SavedWeight, Tensors, Weights
from sglang_accel_plugins.quant.formats.config import Section, quantization_config
from sglang_accel_plugins.quant.scheme import Scheme

if TYPE_CHECKING:
    import torch

    from sglang_accel_plugins.quant.matrix import QuantizedMatrix

METHOD = "modelopt"
STATIC, PER_TOKEN, BLOCKS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"
ALGORITHMS = (STATIC, PER_TOKEN, BLOCKS)
_OWN_FILE, _CONFIG = "hf_quant_config.json", "config.json"
_DEFAULT_BLOCK = 128
_ALL_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_weight_scale)?")
_TOPICS = {
    "algorithm": "the algorithm",
    "kv_cache": "the KV cache",
    "group_size": "the group size",
    "excluded": "the excluded layers",
    "producer": "the producer",
}
Facts = dict[str, Any]  # Has a key of _TOPICS for each topic that a file speaks of.


def describe(files: ModelFiles) -> Checkpoint | None:
    """None if ModelOpt did not make it. Where the files differ, `hf_quant_config.json` counts."""
    block = quantization_config(files)
    method = block.text("quant_method") if block else None
    foreign = bool(method) and not str(method).lower().startswith(METHOD)
    inline = (
        _facts(block) if block and (block.has("quant_algo") or (method and not foreign)) else {}
    )
    # The Hub is not asked for a file that another format's checkpoint has no reason to hold.
    own_file = None if foreign and not files.is_local else files.read_json(_OWN_FILE)
    own = {} if own_file is None else _facts(Section(files.label(_OWN_FILE), own_file))
    if own_file is not None and not {"algorithm", "kv_cache"} & {*own, *inline}:
        raise AccelError(f"{files.label(_OWN_FILE)} has no quant_algo.")
    if not own and not inline:
        return None

    differences = _differences(own, inline) if own and inline else []
    if foreign:
        differences.append(f"{_CONFIG} names the method {method!r}, not {METHOD!r}.")
    facts: Facts = {"algorithm": None} | inline | own
    checkpoint = Checkpoint(METHOD, **facts)
    if checkpoint.algorithm == BLOCKS and not checkpoint.group_size:
        checkpoint = replace(checkpoint, group_size=_DEFAULT_BLOCK)
    refusal = _refusal(checkpoint) or (f"its method is {method!r}" if foreign else None)
    return replace(
        checkpoint,
        disagreements=tuple(differences),
        not_served=refusal,
        needs_plugin=not refusal and checkpoint.algorithm != STATIC,
    )


def _refusal(checkpoint: Checkpoint) -> str | None:
    if checkpoint.algorithm not in ALGORITHMS:
        found = checkpoint.algorithm or "not named"
        return f"its algorithm is {found}, and the plugin serves {', '.join(ALGORITHMS)}"
    if checkpoint.kv_cache not in (None, "FP8"):
        return f"its KV cache is {checkpoint.kv_cache}, not FP8"
    return None


def _facts(section: Section) -> Facts:
    facts: Facts = {}
    while True:  # The settings are at the top, or under one or two "quantization" keys.
        if producer := section.section("producer"):
            version = producer.get("version", (str, int, float), "a string")
            facts["producer"] = f"{producer.text('name') or METHOD} {version or ''}".strip()
        if str(section.text("quant_method")).lower() == "modelopt_fp8":
            facts["algorithm"] = STATIC
        if not (inner := section.section("quantization")):
            break
        section = inner
    if section.has("quant_algo"):
        facts["algorithm"] = _name(section.text("quant_algo"))
    if section.has("kv_cache_quant_algo", "kv_cache_scheme"):
        facts["kv_cache"] = _name(section.text("kv_cache_quant_algo")) or _kv_scheme(section)
    if size := section.number("group_size"):
        facts["group_size"] = size if size > 0 else None
    for key in ("ignore", "exclude_modules"):
        if section.content.get(key) is not None:
            facts["excluded"] = section.names(key)
    return facts


def _name(text: str | None) -> str | None:
    return None if text is None or text.upper() in ("", "NONE") else text.upper()


def _kv_scheme(section: Section) -> str | None:
    scheme = section.get("kv_cache_scheme", (str, dict), "a string or an object")
    if isinstance(scheme, str):
        return _name(scheme.strip())
    if not (parts := section.section("kv_cache_scheme")):
        return None
    bits, kind = parts.number("num_bits"), _name(parts.text("type"))
    if not bits or not kind:
        raise section.fault("kv_cache_scheme", "an object with type and num_bits")
    return f"{'FP' if kind == 'FLOAT' else kind}{bits}".replace("FP4", "NVFP4")


def _differences(own: Facts, inline: Facts) -> list[str]:
    sentences = []
    for key, topic in _TOPICS.items():
        first, second = own.get(key), inline.get(key)
        # A file that is silent on the KV cache says that it is not quantized.
        if first == second or (key != "kv_cache" and not (key in own and key in inline)):
            continue
        if key == "excluded":
            if not (odd := sorted({*own[key]} ^ {*inline[key]})):
                continue
            detail = f"only one of them has {', '.join(odd[:3])}{' and more' * (len(odd) > 3)}"
        else:
            detail = f"{first or 'none'} against {second or 'none'}"
        winner = _OWN_FILE if key in own else _CONFIG
        sentences.append(
            f"{_OWN_FILE} and {_CONFIG} disagree on {topic}: {detail}. {winner} is followed."
        )
    return sentences


def scheme_of(checkpoint: Checkpoint) -> Scheme:
    if checkpoint.algorithm == STATIC:
        return Scheme(STATIC, "fp8", 8, block_rows=None, activations="static")
    if checkpoint.algorithm == PER_TOKEN:
        return Scheme(PER_TOKEN, "fp8", 8, activations="per_token")
    return Scheme(BLOCKS, "fp8", 8, checkpoint.group_size, block_rows=checkpoint.group_size)


def checked_scale(name: str, scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`scale` as fp32 of this shape. On disk it may have more or fewer axes of length 1."""
    if [n for n in scale.shape if n != 1] != [n for n in shape if n != 1]:
        raise AccelError(
            f"{name} has the shape {tuple(scale.shape)}, where the checkpoint's algorithm "
            f"needs {shape}. Check quant_algo in its config."
        )
    scale = scale.float()
    if len(bad := scale[~(scale.isfinite() & (scale > 0))]):
        raise AccelError(f"{name} holds {float(bad[0])}, but a scale is finite and above zero.")
    return scale.reshape(shape)


class Fp8Weight(SavedWeight):
    @property
    def as_stored(self) -> torch.Tensor:
        return self.parts["weight"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.as_stored.shape[0], self.as_stored.shape[1]

    def unpack(self, device: torch.device | None = None) -> QuantizedMatrix:
        from sglang_accel_plugins.quant.matrix import QuantizedMatrix

        if "weight_scale" not in self.parts:
            raise AccelError(
                f"The checkpoint has no {self.name}_scale, which its FP8 weight needs. An update "
                "has to bring the two in one call."
            )
        (n, k), input_scale = self.shape, None
        rows, group = self.scheme.block_rows or n, self.scheme.group or k
        blocks = (-(-n // rows), -(-k // group))
        scales = checked_scale(f"{self.name}_scale", self.parts["weight_scale"], blocks)
        if "input_scale" in self.parts:
            name = f"{self.name.removesuffix('weight')}input_scale"
            input_scale = float(checked_scale(name, self.parts["input_scale"], ()))
        scales = scales.repeat_interleave(rows, 0)[:n]
        return QuantizedMatrix(self.as_stored, scales, group, input_scale=input_scale)


def by_expert(tensors: Tensors) -> Tensors:
    """Llama 4's experts are one [experts, K, N] tensor, with one scale or some blocks for each."""
    waiting: dict[str, dict[bool, torch.Tensor]] = {}
    for name, tensor in tensors:
        found = _ALL_EXPERTS.fullmatch(name)
        if not found or not (found[3] or tensor.itemsize == 1):
            yield name, tensor
            continue
        parts = waiting.setdefault(whole := f"{found[1]}.{found[2]}_proj", {})
        parts[bool(found[3])] = tensor.clone() if tensor.is_cuda else tensor
        if len(parts) < 2:
            continue
        del waiting[whole]
        names = found[2].split("_")
        for expert, (codes, scale) in enumerate(zip(parts[False].mT, parts[True], strict=True)):
            scales = (scale if scale.dim() else scale.expand(len(codes))).chunk(len(names))
            for own, *pair in zip(names, codes.chunk(len(names)), scales, strict=True):
                weight = f"{found[1]}.{expert}.{own}_proj.weight"
                yield from zip((weight, f"{weight}_scale"), pair, strict=True)
    for whole in waiting:
        raise AccelError(f"The checkpoint has only one of {whole} and {whole}_weight_scale.")


def read(checkpoint: Checkpoint, files: Sequence[str], tensors: Tensors) -> Weights:
    """Scales also pass by themselves, for the layers that SGLang serves."""
    import torch

    scheme, waiting = scheme_of(checkpoint), dict[str, Fp8Weight]()
    parts = {"weight", "weight_scale", *["input_scale"] * (scheme.activations == "static")}
    for name, tensor in tensors if checkpoint.algorithm == STATIC else by_expert(tensors):
        layer, _, part = name.rpartition(".")
        is_codes = part == "weight" and tensor.dtype == torch.float8_e4m3fn and tensor.dim() == 2
        if is_codes or part in parts - {"weight"}:
            weight = waiting.setdefault(layer, Fp8Weight(f"{layer}.weight", scheme))
            weight.add(part, tensor)
            if weight.parts.keys() == parts:
                yield weight.name, waiting.pop(layer)
        if not is_codes:
            yield name, tensor
    # A missing scale is an error only if the model uses the weight.
    yield from ((weight.name, weight) for weight in waiting.values() if "weight" in weight.parts)


FORMAT = Format(METHOD, describe, read, lambda checkpoint, module: scheme_of(checkpoint))
