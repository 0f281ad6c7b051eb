"""The names that `--torchao-config` takes for this plugin."""

from dataclasses import dataclass
from typing import Literal

from sglang_accel_plugins import AccelError


@dataclass(frozen=True)
class Scheme:
    name: str
    values: Literal["int4", "int8", "fp8"]
    group: int | None = None
    """How many inputs share a scale. None is all of them."""
    rounds_input: bool = False
    """Whether the input is quantized too, in each call."""
    per_tensor: bool = False
    """Whether all rows share their scale."""

    @staticmethod
    def parse(name: str) -> "Scheme":
        if name not in SCHEMES:
            raise AccelError(f"Unknown scheme {name!r}. {HELP}")
        return SCHEMES[name]

    @property
    def bits(self) -> int:
        return 4 if self.values == "int4" else 8

    def __str__(self) -> str:
        return self.name


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        *(Scheme(f"int4wo-{group}", "int4", group) for group in (32, 64, 128, 256)),
        Scheme("int8wo", "int8"),
        Scheme("int8dq", "int8", rounds_input=True),
        Scheme("fp8wo", "fp8"),
        Scheme("fp8dq-per_tensor", "fp8", rounds_input=True, per_tensor=True),
        Scheme("fp8dq-per_row", "fp8", rounds_input=True),
    )
}
HELP = f"Valid torchao schemes are {', '.join(SCHEMES)}."
