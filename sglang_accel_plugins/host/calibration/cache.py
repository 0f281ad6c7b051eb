"""One rank's calibration statistics on disk, in a file that is replaced whole."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock

from sglang_accel_plugins.utils.files import write_bytes

logger = logging.getLogger(__name__)

FORMAT = 1
Statistics = dict[str, torch.Tensor]
"""By the layer's name."""
_LOCK_SECONDS = 60


class StatisticsCache:
    def __init__(self, folder: Path, key: Mapping[str, Any]) -> None:
        """`key` has all that the statistics depend on."""
        self._key = json.dumps({"format": FORMAT, **key}, sort_keys=True, default=str)
        self.path = folder / f"{hashlib.sha256(self._key.encode()).hexdigest()[:24]}.safetensors"

    def get(self) -> Statistics | None:
        try:
            return self._read()
        except (OSError, ValueError) as error:
            logger.warning("Ignoring the calibration statistics in %s: %s", self.path, error)
            return None

    def share(self, statistics: Statistics) -> Statistics:
        """Store them. If another replica was first, return its own, so that all have one model."""
        header = {"key": self._key, "checksum": self._checksum(statistics)}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS):
                with contextlib.suppress(OSError, ValueError):
                    if earlier := self._read():
                        return earlier
                write_bytes(self.path, safetensors.torch.save(statistics, header))
        except (OSError, NotImplementedError) as error:  # The second: a file system without locks.
            logger.warning(
                "Cannot store %s, so the next start measures again: %s", self.path, error
            )
        return statistics

    def _read(self) -> Statistics | None:
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                names, header = file.keys(), file.metadata() or {}
                statistics = {name: file.get_tensor(name).clone() for name in names}
        except FileNotFoundError:
            return None
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None
        if header.get("checksum") != self._checksum(statistics):
            raise ValueError("its checksum is wrong")
        return statistics

    def _checksum(self, statistics: Statistics) -> str:
        return hashlib.sha256(self._key.encode() + safetensors.torch.save(statistics)).hexdigest()
