"""Reading the `quantization_config` of a model's config.json."""

from typing import Any

from sglang_accel_plugins import AccelError, ModelFiles


class Section:
    """A JSON object whose keys may have any letter case, and whose values are checked."""

    def __init__(self, file: str, content: dict[str, Any]) -> None:
        self._file = file
        self.content = {str(key).lower(): value for key, value in content.items()}

    def has(self, *keys: str) -> bool:
        return any(key in self.content for key in keys)

    def get(self, key: str, kinds: type | tuple[type, ...], expected: str) -> Any:
        value = self.content.get(key)
        if value is not None and (not isinstance(value, kinds) or isinstance(value, bool)):
            raise self.fault(key, expected)
        return value

    def fault(self, key: str, expected: str) -> AccelError:
        found = repr(self.content[key])
        return AccelError(f"{self._file}: {key} should be {expected}, not {found:.80}.")

    def text(self, key: str) -> str | None:
        return (self.get(key, str, "a string") or "").strip() or None

    def number(self, key: str) -> int | None:
        if (value := self.get(key, (int, float), "a whole number")) and value % 1:
            raise self.fault(key, "a whole number")
        return None if value is None else int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.content.get(key)) not in (None, True, False):
            raise self.fault(key, "true or false")
        return default if value is None else bool(value)

    def names(self, key: str) -> tuple[str, ...]:
        """One name may stand for a list of it."""
        names = self.get(key, (list, str), "a list of names") or []
        names = [names] if isinstance(names, str) else names
        if not all(isinstance(name, str) for name in names):
            raise self.fault(key, "a list of names")
        return tuple(names)

    def sections(self, key: str) -> list[tuple[str, "Section"]]:
        """An object of objects, whose own keys keep their letter case."""
        content = self.get(key, dict, "an object") or {}
        if not all(isinstance(own, dict | None) for own in content.values()):
            raise self.fault(key, "an object of objects")
        return [(name, Section(self._file, own or {})) for name, own in content.items()]

    def section(self, key: str) -> "Section | None":
        content = self.get(key, dict, "an object")
        return Section(self._file, content) if content else None


def quantization_config(files: ModelFiles, key: str = "quantization_config") -> Section | None:
    """A multimodal model may keep it in its `text_config`. A file may also hold nothing else."""
    config = Section(files.label("config.json"), files.read_json("config.json") or {})
    language = config.section("text_config") or config
    alone = config if config.has("quant_method") and not config.has("model_type") else None
    return config.section(key) or language.section(key) or alone
