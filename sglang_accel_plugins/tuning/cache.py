"""Tuning results on disk: a file for each shape, replaced whole, so that ranks need no lock."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from sglang_accel_plugins.utils import reading
from sglang_accel_plugins.utils.files import write_json

logger = logging.getLogger(__name__)

FORMAT = 1
_MAX_FILE_BYTES = 1 << 16
Plan = TypeVar("Plan")


class TuningCache:
    """One plugin's plans, as measured on one kind of GPU with one set of library versions."""

    def __init__(self, root: Path, gpu: str, libraries: Mapping[str, str | None]) -> None:
        self._key = {"format": FORMAT, "gpu": gpu, "libraries": dict(libraries)}
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()
        self.folder = root / f"{re.sub(r'[^A-Za-z0-9]+', '-', gpu)}-{digest[:12]}"

    def get(self, shape: str, read: Callable[[object], Plan]) -> Plan | None:
        """`read` makes a plan of what `put` was given, or raises `ValueError`."""
        path = self.folder / f"{shape}.json"
        try:
            content = reading.parse_json(reading.read_bytes(path, _MAX_FILE_BYTES))
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
            for name, value in (self._key | {"shape": shape}).items():
                if content.get(name) != value:
                    raise ValueError(f"its {name!r} is not {value!r}")
            return read(content.get("plan"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            logger.warning("Ignoring the tuning result in %s: %s", path, error)
            return None

    def put(self, shape: str, plan: Mapping[str, str]) -> bool:
        """Store a plan, and say whether that worked."""
        path = self.folder / f"{shape}.json"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(path, self._key | {"shape": shape, "plan": plan})
        except OSError as error:
            logger.warning("Cannot store %s, so the next start goes without it: %s", path, error)
            return False
        return True
