"""Read ModelOpt's two descriptions of a checkpoint, either of which may be missing.

`hf_quant_config.json` is the older. Newer exports repeat it in `config.json`, in other words.
"""

from dataclasses import replace
from typing import Any

from sglang_accel_plugins import AccelError, Checkpoint, ModelFiles

METHOD = "modelopt"
STATIC, PER_TOKEN, BLOCKS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"
ALGORITHMS = (STATIC, PER_TOKEN, BLOCKS)
_OWN_FILE, _CONFIG = "hf_quant_config.json", "config.json"
_DEFAULT_BLOCK = 128
_TOPICS = {
    "algorithm": "the algorithm",
    "kv_cache": "the KV cache",
    "group_size": "the group size",
    "excluded": "the excluded layers",
    "producer": "the producer",
}
Facts = dict[str, Any]  # Has a key of _TOPICS for each topic that a file speaks of.


def read_checkpoint(files: ModelFiles) -> Checkpoint | None:
    """None if ModelOpt did not make it. Where the files differ, `hf_quant_config.json` counts."""
    block = _inline_block(files)
    method = block.text("quant_method") if block else None
    foreign = bool(method) and not str(method).lower().startswith(METHOD)
    inline = (
        _facts(block) if block and (block.has("quant_algo") or (method and not foreign)) else {}
    )
    # The Hub is not asked for a file that another format's checkpoint has no reason to hold.
    own_file = None if foreign and not files.is_local else files.read_json(_OWN_FILE)
    own = {} if own_file is None else _facts(_Section(files.label(_OWN_FILE), own_file))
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


class _Section:
    """A JSON object whose keys may have any letter case, and whose values are checked."""

    def __init__(self, file: str, content: dict[str, Any]) -> None:
        self._file = file
        self._content = {str(key).lower(): value for key, value in content.items()}

    def has(self, *keys: str) -> bool:
        return any(key in self._content for key in keys)

    def get(self, key: str, kinds: type | tuple[type, ...], expected: str) -> Any:
        value = self._content.get(key)
        if value is not None and (not isinstance(value, kinds) or isinstance(value, bool)):
            raise self.fault(key, expected)
        return value

    def fault(self, key: str, expected: str) -> AccelError:
        found = repr(self._content[key])
        return AccelError(f"{self._file}: {key} should be {expected}, not {found:.80}.")

    def text(self, key: str) -> str | None:
        return (self.get(key, str, "a string") or "").strip() or None

    def section(self, key: str) -> "_Section | None":
        content = self.get(key, dict, "an object")
        return _Section(self._file, content) if content else None


def _inline_block(files: ModelFiles) -> _Section | None:
    config = _Section(files.label(_CONFIG), files.read_json(_CONFIG) or {})
    language = config.section("text_config") or config
    return config.section("quantization_config") or language.section("quantization_config")


def _facts(section: _Section) -> Facts:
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
    if size := section.get("group_size", int, "a whole number"):
        facts["group_size"] = size if size > 0 else None
    for key in ("ignore", "exclude_modules"):
        if (names := section.get(key, (list, str), "a list of names")) is not None:
            names = [names] if isinstance(names, str) else names
            if not all(isinstance(name, str) for name in names):
                raise section.fault(key, "a list of names")
            facts["excluded"] = tuple(names)
    return facts


def _name(text: str | None) -> str | None:
    return None if text is None or text.upper() in ("", "NONE") else text.upper()


def _kv_scheme(section: _Section) -> str | None:
    scheme = section.get("kv_cache_scheme", (str, dict), "a string or an object")
    if isinstance(scheme, str):
        return _name(scheme.strip())
    if not (parts := section.section("kv_cache_scheme")):
        return None
    bits, kind = parts.get("num_bits", int, "a whole number"), _name(parts.text("type"))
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
