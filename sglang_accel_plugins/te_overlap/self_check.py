"""Validate an overlap candidate against plain collectives, and time it or SGLang's own path."""

import statistics
import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from sglang_accel_plugins import Overlap, ParallelLinear, ParallelModel
from sglang_accel_plugins.kernels.layout import pad_rows

# A quantized layer may round its activation or output to FP8, and differently for a chunk.
_QUANTIZED_ERROR = 1 / 16
_REPEATS = 5


class SelfCheck:
    """Every rank has to make the same calls."""

    def __init__(self, model: ParallelModel) -> None:
        self._model, self._rank, self._ranks = model, model.group.rank(), model.group.size()
        distinct = {tuple(map(_kind, block)): block for block in reversed(model.blocks)}
        self._layers = [layer for block in distinct.values() for layer in block]
        self._generator = torch.Generator(model.device).manual_seed(self._rank)

    def _input(self, layer: ParallelLinear, overlap: Overlap | None, tokens: int) -> torch.Tensor:
        m = overlap.padded(tokens) // self._ranks if overlap and layer.gathers else tokens
        x = torch.empty((m, layer.inputs), dtype=self._model.dtype, device=self._model.device)
        return x.normal_(generator=self._generator)

    def _run(self, layer: ParallelLinear, overlap: Overlap | None, x: torch.Tensor) -> torch.Tensor:
        if overlap is None:
            return layer.multiply(x) if layer.gathers else self._model.all_reduce(layer.multiply(x))
        run = overlap.gather_and_multiply if layer.gathers else overlap.multiply_and_scatter
        return run(layer, x)

    def _reference(self, layer: ParallelLinear, x: torch.Tensor, padded: int) -> torch.Tensor:
        if layer.gathers:
            whole = x.new_empty((padded, layer.inputs))
            dist.all_gather_into_tensor(whole, x, self._model.group)
            return layer.multiply(whole).float()
        total = layer.multiply(pad_rows(x, padded)).float()
        dist.all_reduce(total, group=self._model.group)
        return total.chunk(self._ranks)[self._rank]

    def fault(self, overlap: Overlap, token_counts: Iterable[int]) -> str | None:
        """The first mismatch on this rank. All cases run, to keep the ranks' collectives paired."""
        faults = []
        # Largest first, so that a workspace which grows on demand does so once.
        for tokens in sorted(set(token_counts), reverse=True):
            for layer in self._layers:
                x = self._input(layer, overlap, tokens)
                result = self._run(layer, overlap, x).float()
                expected = self._reference(layer, x, overlap.padded(tokens))
                rounding = max(4 * torch.finfo(self._model.dtype).eps, 1e-4)
                bound = rounding if layer.weight is not None else _QUANTIZED_ERROR
                if result.shape != expected.shape or not torch.all(
                    (result - expected).norm(dim=1) <= bound * expected.norm(dim=1)
                ):
                    faults.append(f"it gives wrong values for {layer.name} at {tokens} tokens")
        return next(iter(faults), None)

    def seconds(self, overlap: Overlap | None, tokens: int) -> float:
        """The time of the GEMMs and their communication. `overlap=None` times stock SGLang."""
        inputs = [self._input(layer, overlap, tokens) for layer in self._layers]

        def run() -> None:
            for layer, x in zip(self._layers, inputs, strict=True):
                self._run(layer, overlap, x)

        if self._model.device.type != "cuda":
            return self._time(run, 1)
        run()
        return statistics.median(self._time(run, _REPEATS) for _ in range(3))

    def _time(self, run: Callable[[], None], repeats: int) -> float:
        self._synchronize()
        dist.barrier(self._model.cpu_group)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        self._synchronize()
        return (time.perf_counter() - start) / repeats

    def _synchronize(self) -> None:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize()


def _kind(layer: ParallelLinear) -> tuple[object, ...]:
    fp8 = layer.fp8 and (layer.fp8.codes.shape, layer.fp8.gated_scale is None)
    return layer.inputs, layer.biased, layer.weight is None or layer.weight.shape, fp8
