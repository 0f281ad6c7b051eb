"""A model's config files, and what they say about how its weights are stored."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.utils import reading

MAX_CONFIG_BYTES = 32 << 20


@dataclass(frozen=True)
class Checkpoint:
    """A quantized checkpoint, as the plugin that knows its format describes it."""

    method: str
    """The format, such as "modelopt"."""
    algorithm: str | None
    """In upper case, as is `kv_cache`."""
    kv_cache: str | None = None
    group_size: int | None = None
    excluded: tuple[str, ...] = ()
    """Names or globs of the layers that the algorithm was not applied to."""
    producer: str | None = None
    disagreements: tuple[str, ...] = ()
    """A sentence for each point on which the files differ."""
    not_served: str | None = None
    """Why the plugin does not serve this checkpoint, if it does not."""
    needs_plugin: bool = False
    """Whether the host cannot read the format. It is then an error if the plugin steps aside."""
    modules: tuple[tuple[str, str | None], ...] = ()
    """Where the algorithm is set for each module: its name or pattern, and its algorithm."""
    opt_in: bool = False
    """Whether the plugin serves it only if `--plugin` names it."""
    details: Any = None
    """The plugin's own reading of the config. It has to pickle, and an update's has to be equal."""


@dataclass(frozen=True)
class ModelFiles:
    """The files of a folder, or of a model on the Hugging Face Hub."""

    model: str
    revision: str | None = None
    known: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)
    """By file name: content to use in its place, since the host has read or overridden it."""

    @property
    def is_local(self) -> bool:
        return os.path.exists(self.model)

    def label(self, name: str) -> str:
        return os.path.join(self.model, name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in a file, or None if there is no such file."""
        if name in self.known:
            return self.known[name]
        try:
            path = self._find(name)
            if path is None:
                return None
            data = reading.read_bytes(path, MAX_CONFIG_BYTES)
            if not data.strip():
                raise ValueError("it is empty")
            content = reading.parse_json(data)
        except json.JSONDecodeError as error:
            raise AccelError(f"{self.label(name)} is not valid JSON: {error}.") from None
        except (OSError, ValueError) as error:
            raise AccelError(f"Cannot read {self.label(name)}: {error}.") from None
        if not isinstance(content, dict):
            raise AccelError(f"{self.label(name)} does not hold a JSON object.")
        return content

    def _find(self, name: str) -> Path | None:
        if self.is_local:
            path = Path(self.model, name)
            return path if os.path.lexists(path) else None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise ValueError("there is no such folder, and huggingface_hub is missing") from None
        try:
            return Path(hf_hub_download(self.model, name, revision=self.revision))
        except (errors.EntryNotFoundError, errors.HFValidationError):
            return None


def is_downloaded(model: str, name: str) -> bool:
    """Whether a file of a model's main branch is in the Hub's cache. This sends no request."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return isinstance(try_to_load_from_cache(model, name), str)
    except errors.HFValidationError:
        return False
