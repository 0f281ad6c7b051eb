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

    def section(self, key: str) -> "Section | None":
        content = self.get(key, dict, "an object")
        return Section(self._file, content) if content else None


def quantization_config(files: ModelFiles, key: str = "quantization_config") -> Section | None:
    """A multimodal model may keep it in its `text_config`."""
    config = Section(files.label("config.json"), files.read_json("config.json") or {})
    language = config.section("text_config") or config
    return config.section(key) or language.section(key)
