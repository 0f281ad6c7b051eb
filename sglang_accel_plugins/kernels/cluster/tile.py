"""Compile and launch gemm.cuh, whatever the kind of its weights."""

import ctypes
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from typing_extensions import Self

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.cluster import nvrtc, wgmma
from sglang_accel_plugins.kernels.layout import round_up
from sglang_accel_plugins.kernels.waves import before_last_wave

SHARED_BYTES = 226 << 10
"""For stages or sums. With one more KiB for the barriers, it is all that an SM has."""
TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_PRODUCER_REGISTERS = 32
_MAX_STAGES = 32
_IN_FLIGHT_BYTES = 48 << 10
"""Of weights, for each SM. That fills the memory's pipeline, and more only delays `x`."""


class Operands(NamedTuple):
    """What a kind of weights adds to a tile, to make a kernel of it."""

    name: str
    file: str
    macros: tuple[tuple[str, object], ...]
    dtype: torch.dtype
    types: str
    """Of the MMA's operands, as PTX names them."""
    column_bytes: int
    """What a stage holds for each column."""
    instruction: str
    """One of "mma", "wgmma-rs" and "wgmma-ss". The last takes the weights from shared memory."""

    @property
    def slice(self) -> int:
        """The inputs in 128 bytes of `x`."""
        return 64 if self.types in TYPES.values() else 128


class _Work(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("m", "n", "first_column", "tiles", "steps", "stages", "in_flight", "by_slice")
    )


@dataclass(frozen=True)
class Tile:
    """A CTA has an SM to itself, so those of the next GEMM cannot crowd onto a few SMs."""

    block_m: int
    block_n: int
    block_k: int
    warps_n: int
    warps_k: int
    """How many warps share each column. They split a stage along K."""
    split_k: int
    """How many CTAs share each output tile, as a cluster."""

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    @property
    def is_persistent(self) -> bool:
        return self.warps_k == self.split_k == 1

    @property
    def bands(self) -> int:
        """Neither `wgmma` nor TMA takes more than 256 tokens."""
        return 1 if self.block_m <= 256 else 2

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread at launch, and for a consumer after the producers gave theirs up."""
        groups = self.warps // 4
        at_launch = min(512 // (groups + 1) // 8 * 8, 168)
        spare = (at_launch - _PRODUCER_REGISTERS) // groups // 8 * 8
        return at_launch, min(at_launch + spare, 256)

    @property
    def sums(self) -> int:
        """For each consumer thread."""
        return self.block_n // 16 // self.warps_n * round_up(self.block_m, 8) // 2

    def has_registers(self, held: int) -> bool:
        """Whether ptxas gets by without spilling, if a consumer holds so many in the main loop."""
        at_launch, for_consumers = self.registers
        return held + 48 <= for_consumers and self.block_m // self.bands // 2 + 30 <= at_launch

    def x_offset(self, operands: Operands) -> int:
        return round_up(self.block_n * operands.column_bytes, 1024)

    def stage_bytes(self, operands: Operands) -> int:
        x_bytes = self.block_m * self.block_k // operands.slice * 128
        return self.x_offset(operands) + round_up(x_bytes, 1024)

    def stages(self, operands: Operands) -> int:
        return min(SHARED_BYTES // self.stage_bytes(operands), _MAX_STAGES)

    def shared_bytes(self, operands: Operands) -> int:
        """Always over half of an SM's."""
        parts = self.warps_k + (self.split_k > 1)
        sums = 0 if self.is_persistent else parts * self.block_m * (self.block_n + 4) * 4 + 128
        return max(self.stages(operands) * self.stage_bytes(operands), sums, 116 << 10)

    def steps(self, k: int) -> int:
        return -(-k // self.block_k)

    def tiles(self, m: int, n: int) -> tuple[int, int]:
        return -(-m // self.block_m), -(-n // self.block_n)

    def can_launch(self, operands: Operands, n: int, k: int) -> bool:
        on_wgmma = operands.instruction != "mma"
        return (
            self.warps % 4 == 0
            and self.warps <= 28
            and self.block_n % (16 * self.warps_n) == 0
            and self.block_k % (operands.slice * self.warps_k) == 0
            and (self.block_m % (8 * self.bands) == 0 or (self.block_m == 1 and not on_wgmma))
            and not (on_wgmma and self.warps_n % 4)
            and self.split_k <= min(8, self.steps(k))
            and self.stages(operands) > 1
            and self.shared_bytes(operands) <= SHARED_BYTES
            and self.block_m * n < 1 << 31
        )

    @functools.cache  # noqa: B019
    def program(self, operands: Operands) -> nvrtc.Program:
        on_wgmma = operands.instruction != "mma"
        macros = dict(operands.macros) | {
            "NAME": operands.name,
            "TYPE": f'"{TYPES[operands.dtype]}"',
            "SUM": "int" if operands.types == "s8" else "float",
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "WARPS_N": self.warps_n,
            "WARPS_K": self.warps_k,
            "SPLIT_K": self.split_k,
            "BANDS": self.bands,
            "SLICE": operands.slice,
            "WGMMA": int(on_wgmma),
            "WEIGHT_BYTES": self.block_n * operands.column_bytes,
            "X_OFFSET": self.x_offset(operands),
            "STAGE_BYTES": self.stage_bytes(operands),
            "LAUNCH_REGISTERS": self.registers[0],
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "CONSUMER_REGISTERS": self.registers[1],
        }
        lines = [f"#define {name} {value}" for name, value in macros.items()]
        lines.append('#include "stages.cuh"')
        if on_wgmma:
            given = (self.block_m, self.bands, operands.types, operands.instruction == "wgmma-rs")
            lines.append(wgmma.source(*given))
        lines.append(f'#include "{operands.file}"')
        return nvrtc.Program(operands.name, "\n".join(lines), self.registers[0])

    def compilations(self, operands: Operands) -> dict[Hashable, Callable[[], object]]:
        sources = (tile.program(operands).source for tile in self.family)
        return {source: functools.partial(nvrtc.build, source) for source in sources}

    def launches(self, m: int, n: int, sms: int) -> list[tuple[Self, range]]:
        """Where the last wave would leave most SMs idle, tiles of half the height take it."""
        edge = before_last_wave(*self.tiles(m, n), sms) * self.block_n
        if not (self.has_halves and edge):
            return [(self, range(n))]
        return [(self, range(edge)), (self.halved, range(edge, n))]

    @property
    def has_halves(self) -> bool:
        return self.is_persistent and self.block_m >= 128 and self.block_m % 16 == 0

    @property
    def halved(self) -> Self:
        return replace(self, block_m=self.block_m // 2)

    @property
    def family(self) -> list[Self]:
        """All the tiles that a launch can come to."""
        return [self, *(self.halved.family if self.has_halves else ())]

    def launch(
        self,
        operands: Operands,
        maps: tuple[Any, Any],
        x: torch.Tensor,
        output: ctypes.Structure,
        problem: tuple[int, int, int],
    ) -> None:
        """`maps` describe the weights to TMA. `problem` is M, N, and how many stages span K."""
        (m, n, steps), sms = problem, gpu.hardware().sms
        width = x.shape[1] * x.element_size()
        for tile, columns in self.launches(m, n, sms):
            has_gaps = m < tile.block_m and operands.instruction != "mma"
            by_slice = has_gaps or tile.bands > 1 or width % 128 > 0
            rows = -(-min(m, tile.block_m) // tile.bands)
            if by_slice:
                layout = (width // 2, len(x), 1), (width, width), (64, rows, 1)
            else:
                layout = (
                    (64, len(x), width // 128),
                    (width, 128),
                    (64, rows, tile.block_k // operands.slice),
                )
            count, stages = math.prod(tile.tiles(m, len(columns))), tile.stages(operands)
            in_flight = min(max(2, _IN_FLIGHT_BYTES // tile.x_offset(operands)), stages)
            work = _Work(m, n, columns.start, count, steps, stages, in_flight, by_slice)
            nvrtc.load(tile.program(operands), x.device.index)(
                min(count, sms) if tile.is_persistent else count * tile.split_k,
                32 * tile.warps + 128,
                1024 + tile.shared_bytes(operands),
                [*maps, nvrtc.tensor_map(x.data_ptr(), 2, *layout, 128), output, work],
            )


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
