"""The torch backend: asynchronous collectives around each layer's own GEMM."""

import importlib
from typing import Any

import torch
import torch.distributed as dist

from sglang_accel_plugins import Overlap, ParallelLinear, ParallelModel
from sglang_accel_plugins.kernels.layout import dense, pad_rows, round_up
from sglang_accel_plugins.kernels.norm_act import reference


class Chunked(Overlap):
    """Splits each rank's tokens into chunks, and sends one during the GEMM of another."""

    backend = "torch"

    def __init__(self, model: ParallelModel, chunks: int = 4) -> None:
        self.model, self.ranks, self.chunks = model, model.group.size(), chunks
        self.label = f"{chunks} chunks"

    def obstacle(self) -> str | None:
        """Why this rank cannot use this candidate, if it cannot. Runs no collective."""
        return None

    def set_up(self) -> None:
        """Called on all ranks together, once none has an obstacle."""

    def release(self) -> None:
        """Called on all ranks together, if this candidate will not be used."""

    def padded(self, tokens: int) -> int:
        return round_up(tokens, self.ranks)

    def _cuts(self, tokens: int) -> list[slice]:
        step = -(-tokens // self.chunks)
        return [slice(first, min(first + step, tokens)) for first in range(0, tokens, step)]

    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        part = to_send(layer, part)
        pending: list[tuple[slice, torch.Tensor, Any]] = []
        for cut in self._cuts(len(part)):
            chunk = part.new_empty((self.ranks, *part[cut].shape))
            # Sent as bytes, since gloo has no FP8 type.
            into, own = (t.view(torch.uint8) for t in (chunk.flatten(0, 1), part[cut]))
            work = dist.all_gather_into_tensor(into, own, self.model.group, async_op=True)
            pending.append((cut, chunk, work))

        result = GatheredOutput(layer, self.ranks, len(part))
        for cut, chunk, work in pending:
            work.wait()
            result.add(cut, chunk)
        return result.whole.flatten(0, 1)

    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        parts = pad_rows(x, self.padded(len(x))).view(self.ranks, -1, x.shape[1])
        result = None
        pending: list[tuple[torch.Tensor, Any]] = []
        for cut in self._cuts(parts.shape[1]):
            output = multiply_chunk(layer, parts[:, cut]).flatten(0, 1)
            if result is None:
                result = output.new_empty((parts.shape[1], output.shape[1]))
            work = dist.reduce_scatter_tensor(
                result[cut], output, group=self.model.group, async_op=True
            )
            pending.append((output, work))  # Keeps `output` alive until it has been sent.
        for _, work in pending:
            work.wait()
        assert result is not None
        return result


class Symmetric(Chunked):
    """torch's fused GEMMs over symmetric memory, for unquantized layers without bias."""

    def __init__(self, model: ParallelModel) -> None:
        super().__init__(model)
        self.label = "symmetric memory"

    def obstacle(self) -> str | None:
        if all(plain_weight(layer) is None for block in self.model.blocks for layer in block):
            return "it needs unquantized layers without bias"
        importlib.import_module("torch.distributed._symmetric_memory")  # Registers its operators.
        return None

    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        if (weight := plain_weight(layer)) is None:
            return super().gather_and_multiply(layer, part)
        outputs: list[torch.Tensor] = torch.ops.symm_mem.fused_all_gather_matmul(
            dense(part), [weight.T], 0, self.model.group.group_name
        )[1]
        return outputs[0]

    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        if (weight := plain_weight(layer)) is None:
            return super().multiply_and_scatter(layer, x)
        result: torch.Tensor = torch.ops.symm_mem.fused_matmul_reduce_scatter(
            pad_rows(x, self.padded(len(x))), weight.T, "sum", 0, self.model.group.group_name
        )
        return result


def to_send(layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
    """Quantize `x` before it is sent if the layer takes FP8, which halves the traffic."""
    if layer.fp8 is None or x.dtype == reference.FP8:
        return dense(x)
    if not x.is_cuda:
        return reference.quantize_static(x, layer.fp8.input_scale)
    from sglang_accel_plugins.kernels.norm_act import launch

    return launch.quantize_static(dense(x), layer.fp8.input_scale)


def plain_weight(layer: ParallelLinear) -> torch.Tensor | None:
    """The weight of an unquantized layer without bias, or else None."""
    return None if layer.biased else layer.weight


def multiply_chunk(layer: ParallelLinear, chunk: torch.Tensor) -> torch.Tensor:
    """[ranks, tokens, K] to [ranks, tokens, N]."""
    if (weight := plain_weight(layer)) is not None:
        # A batched GEMM takes the strided chunk as it is, which saves a copy.
        return torch.bmm(chunk, weight.T.expand(len(chunk), -1, -1))
    return dense(layer.multiply(dense(chunk.flatten(0, 1)))).view(*chunk.shape[:2], -1)


class GatheredOutput:
    """Multiplies gathered chunks, and writes their outputs in the original token order."""

    whole: torch.Tensor

    def __init__(self, layer: ParallelLinear, ranks: int, tokens: int) -> None:
        self._layer, self._shape = layer, (ranks, tokens)

    def add(self, cut: slice, chunk: torch.Tensor) -> None:
        if (weight := plain_weight(self._layer)) is not None:
            if not cut.start:
                self.whole = chunk.new_empty((*self._shape, len(weight)))
            torch.bmm(chunk, weight.T.expand(len(chunk), -1, -1), out=self.whole[:, cut])
            return
        output = multiply_chunk(self._layer, chunk)
        if not cut.start:
            self.whole = output.new_empty((*self._shape, output.shape[-1]))
        self.whole[:, cut] = output
