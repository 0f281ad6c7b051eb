"""How a layer is quantized, whichever flag or checkpoint asked for it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Scheme:
    name: str
    codes: Literal["uint", "int", "fp8"]
    bits: int
    group: int | None = None
    """How many consecutive inputs share a scale. None is all of them."""
    block_rows: int | None = 1
    """How many consecutive outputs share a scale. None is a whole matrix."""
    activations: Literal[
        "16-bit", "static", "per_token", "torchao_per_token", "torchao_per_tensor"
    ] = "16-bit"
    """Or how they are quantized to the codes' type. torchao rounds their scales to 16 bits."""
    quantizer: Literal["hqq", "torchao"] | None = None
    """What quantizes a 16-bit weight. With None, only a checkpoint can supply the codes."""
    packing: int = 32
    """The bits of a word, for weight-only layers."""
    zero_points: bool = False
    """Whether each group has a whole zero point, in place of an offset."""
    act_order: bool = False
    """Whether a group's inputs are scattered."""

    @classmethod
    def wna16(cls, bits: int, group: int | None, act_order: bool = False) -> "Scheme":
        """As GPTQ and AWQ have it. A symmetric one has its zero points in the middle."""
        name = f"W{bits}A16" + f"-{group}" * bool(group) + "-act-order" * act_order
        return cls(name, "uint", bits, group, zero_points=True, act_order=act_order)

    @property
    def per_tensor(self) -> bool:
        return self.activations == "torchao_per_tensor"

    @property
    def smooths(self) -> bool:
        """Whether its activations are int8, which a few large inputs ruin unless smoothed."""
        return self.codes == "int" and self.activations != "16-bit"

    @property
    def is_calibrated(self) -> bool:
        return self.quantizer == "hqq" or self.bits == 4 or self.smooths

    def __str__(self) -> str:
        return self.name
