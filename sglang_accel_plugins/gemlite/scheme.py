"""The names that `--torchao-config` takes for this plugin."""

import re
from dataclasses import dataclass

from sglang_accel_plugins import AccelError

DEFAULT = "gemlite-32-4-64"
SMALLEST_GROUP = 32  # gemlite accepts 16 and 96 too, and then computes wrong results.
HELP = (
    "Valid gemlite schemes are gemlite-<packing>-<bits>-<group> and gemlite-<bits>-<group>, such "
    f"as {DEFAULT}: packing 8, 16 or 32; bits 2, 4 or 8; group 32, 64, 128 or a larger power of "
    "two, or None for one group in each row."
)
_NAME = re.compile(r"gemlite(?:-(8|16|32))?-([248])-([1-9][0-9]{0,8}|[Nn]one)")


@dataclass(frozen=True)
class Scheme:
    packing: int
    bits: int
    group: int | None

    @classmethod
    def parse(cls, name: str) -> "Scheme":
        if match := _NAME.fullmatch(name):
            group = int(match[3]) if match[3].isdigit() else None
            if group is None or (group >= SMALLEST_GROUP and group.bit_count() == 1):
                return cls(int(match[1] or 32), int(match[2]), group)
        raise AccelError(f"Unknown scheme {name!r}. {HELP}")

    def __str__(self) -> str:
        return f"gemlite-{self.packing}-{self.bits}-{self.group}"
