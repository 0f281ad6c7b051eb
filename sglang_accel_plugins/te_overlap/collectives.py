"""The torch backend: torch's own collectives, around whatever product a layer has."""

import importlib
from typing import Any

import torch
import torch.distributed as dist

from sglang_accel_plugins import Overlap, ParallelLinear, ParallelModel
from sglang_accel_plugins.kernels.fp8 import reference
from sglang_accel_plugins.kernels.layout import dense, pad_rows
from sglang_accel_plugins.te_overlap.buckets import round_up


class Chunked(Overlap):
    """Cuts each rank's part into chunks. One chunk travels while another is multiplied."""

    backend = "torch"

    def __init__(self, model: ParallelModel, chunks: int = 4) -> None:
        self.model, self.ranks, self.chunks = model, model.group.size(), chunks
        self.label = f"{chunks} chunks"

    def obstacle(self) -> str | None:
        """What keeps this rank from using it. Waits for no other rank."""
        return None

    def set_up(self) -> None:
        """Called on all ranks together, once none has an obstacle."""

    def release(self) -> None:
        """Called on all ranks together, if it is not going to be used."""

    def padded(self, tokens: int) -> int:
        return round_up(tokens, self.ranks)

    def _cuts(self, rows: int) -> list[slice]:
        step = -(-rows // self.chunks)
        return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]

    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        part = to_send(layer, part)
        under_way: list[tuple[slice, torch.Tensor, Any]] = []
        for cut in self._cuts(len(part)):
            chunk = part.new_empty((self.ranks, *part[cut].shape))
            # As bytes, since gloo knows no FP8.
            into, own = (t.view(torch.uint8) for t in (chunk.flatten(0, 1), part[cut]))
            work = dist.all_gather_into_tensor(into, own, self.model.group, async_op=True)
            under_way.append((cut, chunk, work))

        result = None
        if layer.weight is not None:
            result = part.new_empty((self.ranks, len(part), len(layer.weight)))
        for cut, chunk, work in under_way:
            work.wait()
            if result is not None and not layer.biased:
                multiply_chunk(layer, chunk, out=result[:, cut])
                continue
            product = multiply_chunk(layer, chunk)
            if result is None:
                result = product.new_empty((self.ranks, len(part), product.shape[-1]))
            result[:, cut] = product
        assert result is not None
        return result.flatten(0, 1)

    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        parts = pad_rows(x, self.padded(len(x))).view(self.ranks, -1, x.shape[1])
        result = None
        under_way: list[tuple[torch.Tensor, Any]] = []
        for cut in self._cuts(parts.shape[1]):
            product = multiply_chunk(layer, parts[:, cut]).flatten(0, 1)
            if result is None:
                result = product.new_empty((parts.shape[1], product.shape[1]))
            work = dist.reduce_scatter_tensor(
                result[cut], product, group=self.model.group, async_op=True
            )
            under_way.append((product, work))  # Its memory may not be reused before the wait.
        for _, work in under_way:
            work.wait()
        assert result is not None
        return result


class Symmetric(Chunked):
    """torch's fused products over symmetric memory, for unquantized layers without bias."""

    def __init__(self, model: ParallelModel) -> None:
        super().__init__(model)
        self.label = "symmetric memory"

    @staticmethod
    def serves(layer: ParallelLinear) -> bool:
        return layer.weight is not None and not layer.biased

    def obstacle(self) -> str | None:
        if not any(self.serves(layer) for block in self.model.blocks for layer in block):
            return "it needs unquantized layers without bias"
        importlib.import_module("torch.distributed._symmetric_memory")  # Registers its operators.
        return None

    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        if layer.weight is None or not self.serves(layer):
            return super().gather_and_multiply(layer, part)
        products: list[torch.Tensor] = torch.ops.symm_mem.fused_all_gather_matmul(
            dense(part), [layer.weight.T], 0, self.model.group.group_name
        )[1]
        return products[0]

    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        if layer.weight is None or not self.serves(layer):
            return super().multiply_and_scatter(layer, x)
        result: torch.Tensor = torch.ops.symm_mem.fused_matmul_reduce_scatter(
            pad_rows(x, self.padded(len(x))), layer.weight.T, "sum", 0, self.model.group.group_name
        )
        return result


def to_send(layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
    """`x` in FP8 if the layer would first make it that, which halves the bytes that travel."""
    if layer.fp8 is None or x.dtype == reference.FP8:
        return dense(x)
    if not x.is_cuda:
        return reference.quantize(x, layer.fp8.input_scale)
    from sglang_accel_plugins.kernels.fp8 import inputs

    return inputs.quantize(dense(x), layer.fp8.input_scale)


def multiply_chunk(
    layer: ParallelLinear, chunk: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    """[ranks, rows, inputs] to [ranks, rows, outputs]. Only a plain weight can take `out`."""
    if layer.weight is not None and not layer.biased:
        # A batched product reads and writes rows that lie apart, which saves a copy of them.
        return torch.bmm(chunk, layer.weight.T.expand(len(chunk), -1, -1), out=out)
    return dense(layer.multiply(dense(chunk.flatten(0, 1)))).view(*chunk.shape[:2], -1)
