"""Which scheme one of torchao's serialized objects stands for.

A config in config.json and a tensor in a safetensors header are both {"_type", "_data"}. They are
read as plain data: torchao would build whichever class they name.
"""

from collections.abc import Callable
from typing import Any

from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.scheme import Scheme

# A lower bound this small only keeps a row of zeros from giving NaN, which ours never does.
_HARMLESS_BOUND = 1e-10
MALFORMED = (KeyError, TypeError, AttributeError, IndexError, ValueError)
"""What reading an object of the wrong structure raises."""


class OtherFormat(Exception):
    """Its text names the format."""


def _word(value: Any) -> str:
    """An enum's member or a dtype, which is saved either as an object or as a bare string."""
    return str(value["_data"] if isinstance(value, dict) else value).lower()


def _require(saved: Any, key: str, default: Any, allowed: Callable[[Any], object]) -> Any:
    value = saved["_data"].get(key, default)
    if not allowed(value):
        raise OtherFormat(f"{saved['_type']} with {key} {_spell(value)}")
    return value


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_spell, value)) + "]"
    if isinstance(value, dict):
        return str(value["_type"] if isinstance(value["_data"], dict) else value["_data"])
    return str(value)


def _granularity(saved: Any, *allowed: str) -> str:
    """The one that activations and weights share. The first of `allowed` is the default."""

    def kinds(value: Any) -> set[str]:
        both = value if isinstance(value, list) else [value or {"_type": allowed[0], "_data": {}}]
        return {g["_type"] if g["_data"].get("dim", -1) in (-1, 1) else "" for g in both}

    value = _require(saved, "granularity", None, lambda v: kinds(v) in [{a} for a in allowed])
    return kinds(value).pop()


def _require_e4m3(saved: Any, key: str) -> None:
    _require(saved, key, "float8_e4m3fn", lambda value: _word(value) == "float8_e4m3fn")


def _int4(saved: Any, group: Any) -> Scheme:
    if f"int4wo-{group}" not in SCHEMES:
        raise OtherFormat(f"{saved['_type']} with groups of {group}")
    return SCHEMES[f"int4wo-{group}"]


def _int8dq(saved: Any, mapping: str) -> Scheme:
    _granularity(saved, "PerRow")
    _require(saved, mapping, "symmetric", lambda value: _word(value) == "symmetric")
    _require(saved, "reduce_range", False, lambda value: not value)
    return SCHEMES["int8dq"]


def _fp8dq(saved: Any, dtype: str, bounds: str) -> Scheme:
    _require_e4m3(saved, dtype)
    _require(saved, f"{bounds}_lb", None, lambda value: (value or 0) <= _HARMLESS_BOUND)
    _require(saved, f"{bounds}_ub", None, lambda value: value is None)
    per_row = _granularity(saved, "PerTensor", "PerRow") == "PerRow"
    return SCHEMES["fp8dq-per_row" if per_row else "fp8dq-per_tensor"]


def of_config(saved: Any) -> Scheme:
    match saved["_type"]:
        case "Int4WeightOnlyConfig":
            readable = ("plain", "tile_packed_to_4d")
            _require(saved, "int4_packing_format", "plain", lambda v: _word(v) in readable)
            # 16 is for AMD GPUs, whose tiles have the same shape and another order.
            _require(saved, "int4_tile_packed_ntile", 8, lambda value: value == 8)
            scheme = _int4(saved, saved["_data"].get("group_size", 128))
        case "Int8WeightOnlyConfig":
            _require(saved, "group_size", None, lambda value: value is None)
            _granularity(saved, "PerRow", "PerTensor")
            scheme = SCHEMES["int8wo"]
        case "Int8DynamicActivationInt8WeightConfig":
            scheme = _int8dq(saved, "act_mapping_type")
        case "Float8WeightOnlyConfig":
            _require_e4m3(saved, "weight_dtype")
            _granularity(saved, "PerRow", "PerTensor")
            scheme = SCHEMES["fp8wo"]
        case "Float8DynamicActivationFloat8WeightConfig":
            _require_e4m3(saved, "weight_dtype")
            _require(saved, "packing_format", "plain", lambda value: _word(value) == "plain")
            scheme = _fp8dq(saved, "activation_dtype", "activation_value")
        case other:
            raise OtherFormat(str(other))
    if (version := saved.get("_version", 1)) != 2:
        raise OtherFormat(f"version {version!r} of {saved['_type']}")
    return scheme


def of_tensor(saved: Any) -> Scheme:
    quantizing = saved["_data"].get("act_quant_kwargs")
    match saved["_type"]:
        case "Int4TilePackedTo4dTensor" | "Int4Tensor":
            _require(saved, "activation_dtype", "bfloat16", lambda v: _word(v) == "bfloat16")
            return _int4(saved, saved["_data"]["block_size"][-1])
        case "Int8Tensor":
            return _int8dq(quantizing, "mapping_type") if quantizing else SCHEMES["int8wo"]
        case "Float8Tensor":
            return (
                _fp8dq(quantizing, "float8_dtype", "hp_value") if quantizing else SCHEMES["fp8wo"]
            )
        case other:
            raise OtherFormat(str(other))
