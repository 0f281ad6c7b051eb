"""The names that `--torchao-config` takes for this plugin."""

import re

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.quant.scheme import Scheme

DEFAULT = "gemlite-32-4-64"
_MIN_GROUP = 32  # gemlite accepts 16 and 96 too, and then computes wrong results.
HELP = (
    "Valid gemlite schemes are gemlite-<packing>-<bits>-<group> and gemlite-<bits>-<group>, such "
    f"as {DEFAULT}: packing 8, 16 or 32; bits 4 or 8; group 32, 64, 128 or a larger power of "
    "two, or None for one group in each row."
)
_NAME = re.compile(r"gemlite(?:-(8|16|32))?-([248])-([1-9][0-9]{0,8}|[Nn]one)")


def parse(name: str) -> Scheme:
    if match := _NAME.fullmatch(name):
        packing, bits = int(match[1] or 32), int(match[2])
        group = int(match[3]) if match[3].isdigit() else None
        if bits == 2:
            raise AccelError(
                f"{name} is refused: even calibrated, 2 bits more than double a model's "
                f"perplexity. Use {DEFAULT}."
            )
        if group is None or (group >= _MIN_GROUP and group.bit_count() == 1):
            name = f"gemlite-{packing}-{bits}-{group}"
            return Scheme(name, "uint", bits, group, quantizer="hqq", packing=packing)
    raise AccelError(f"Unknown scheme {name!r}. {HELP}")
