"""Run large prefills on the host's sequence-parallel path, with a plugin's overlapped GEMMs.

The decoder decides whether to overlap, and gathers the tokens before it returns. SGLang's own
gather, just before the logits, does not work: embedding models never reach it, and it is outside
the prefill's CUDA graph, whose padded token count may have led to a different decision.
"""

import functools
import inspect
from typing import Any

import torch

from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.overlap import structure
from sglang_accel_plugins.overlap_types import Overlap, OverlapPlan, ParallelModel


def prepare() -> None:
    """Call before the model is built, so that its layers support sequence parallelism."""
    seams.FLAGS.get()().sp.enabled = True


class OverlappedDecoder:
    def __init__(self, plugin: str, model: torch.nn.Module) -> None:
        self.plugin, self._name = plugin, type(model).__name__
        self._decoder = structure.find_decoder(plugin, model)
        self._overlap: Overlap | None = None  # Set during an overlapped forward pass.
        self._tokens = self._gemms = 0

    def hand_over(self, active: ActivePlugins) -> None:
        """Offer the loaded and warmed-up model to the plugin, and install its plan."""
        engine, self._group = active.engine, seams.PARALLEL.get()().tp_group
        device = next(self._decoder.parameters()).device
        blocks = [
            {
                linear: structure.describe(f"layers.{index}.{name}", linear, engine.dtype)
                for name, linear in structure.linears_of(block)
            }
            for index, block in enumerate(self._decoder.layers)
        ]
        self._layers = {linear: layer for block in blocks for linear, layer in block.items()}
        assert engine.most_tokens is not None
        model = ParallelModel(
            self._name,
            [list(block.values()) for block in blocks],
            engine.dtype,
            device,
            engine.most_tokens,
            self._group.device_group,
            self._group.cpu_group,
            self._group.all_reduce,
        )
        with torch.no_grad():
            plan = active.offer(model)
        active.check_each_took_some(ParallelModel)
        # On the device, so that replays of a CUDA graph are counted too.
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)
        self._install(plan)

    def counters(self) -> dict[str, int]:
        return dict(zip(("prefills", "products"), self._counts.tolist(), strict=True))

    def reset_counters(self) -> None:
        self._counts.zero_()

    def _install(self, plan: OverlapPlan) -> None:
        original = self._decoder.forward
        names = list(inspect.signature(original).parameters)

        @functools.wraps(original)
        def forward(*arguments: Any, **keywords: Any) -> Any:
            given = {**dict(zip(names, arguments, strict=False)), **keywords}
            if given["forward_batch"].forward_mode.is_extend():
                tokens = given["positions"].shape[-1]
                if overlap := plan.choose(tokens):
                    return self._run(overlap, tokens, lambda: original(*arguments, **keywords))
            return original(*arguments, **keywords)

        self._decoder.forward = forward
        seams.RUNS_SP.replace(lambda *arguments, **keywords: self._overlap is not None)
        seams.SP_ENTRY.replace(self._own_part)
        seams.SP_GATHER.replace(self._gather_and_multiply)
        seams.SP_SCATTER.replace(self._multiply_and_scatter)

    def _run(self, overlap: Overlap, tokens: int, forward: Any) -> torch.Tensor:
        self._overlap, self._tokens, self._gemms = overlap, tokens, 0
        try:
            part = forward()
        finally:
            self._overlap = None
            seams.FORWARD_FLAGS.get()().set("sp_active", False)
        if self._gemms != len(self._layers) or not isinstance(part, torch.Tensor):
            raise RuntimeError(
                f"{self._name} does not run as the {self.plugin} plugin expects: "
                f"{self._gemms} of its {len(self._layers)} GEMMs went through it."
            )
        self._counts[0] += 1
        self._counts[1] += self._gemms
        whole: torch.Tensor = seams.SP_EXIT.get()(part, num_tokens=tokens)
        return whole

    def _own_part(self, hidden_states: torch.Tensor) -> torch.Tensor:
        # Imported late, so that an engine without plugins does not import kernels/.
        from sglang_accel_plugins.kernels.layout import pad_rows

        assert self._overlap is not None
        padded = pad_rows(hidden_states, self._overlap.padded(self._tokens))
        return padded.chunk(self._group.world_size)[int(self._group.rank_in_group)]

    def _gather_and_multiply(self, linear: Any, part: Any, bias: object) -> torch.Tensor:
        assert self._overlap is not None
        self._gemms += 1
        if isinstance(part, tuple):  # FP8 from the host's fused norm, with the layer's own scale.
            part = part[0]
        return self._overlap.gather_and_multiply(self._layers[linear], part)[: self._tokens]

    def _multiply_and_scatter(self, linear: Any, x: torch.Tensor, bias: object) -> torch.Tensor:
        assert self._overlap is not None
        self._gemms += 1
        return self._overlap.multiply_and_scatter(self._layers[linear], x)
