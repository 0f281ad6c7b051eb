"""The hooks that a plugin may implement.

None of them runs for a request. A plugin takes only the arguments that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles
from sglang_accel_plugins.expert_types import ExpertsImplementation, ExpertsLayer
from sglang_accel_plugins.layer_types import (
    EncodedWeight,
    GateImplementation,
    GateLayer,
    HeadLayer,
    LeftAlone,
    LinearImplementation,
    LinearLayer,
    NormImplementation,
    NormLayer,
    StoredLinear,
)
from sglang_accel_plugins.overlap_types import OverlapPlan, ParallelModel
from sglang_accel_plugins.settings import Option, Settings

if TYPE_CHECKING:
    import torch

GROUP = "sglang_accel_plugins"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@dataclass(frozen=True)
class EngineInfo:
    """The engine that is starting."""

    device: str
    """"cuda", or "cpu" for a dry run."""
    dtype: torch.dtype
    quantization: str | None
    """The method that the checkpoint or `--quantization` names."""
    deterministic: bool
    """Whether results must not depend on the batch."""
    most_tokens: int | None = None
    """The size of a full prefill batch."""
    calibrates: bool = False
    """Whether the text of `accel_calibration` will run. Not yet known in `accel_check`."""
    is_dummy: bool = False
    """Whether the weights are random, as they are for tuning and timing."""


@dataclass(frozen=True)
class CalibrationText:
    identity: str
    """Equal for equal texts. Statistics are cached under it."""
    tokenize: Callable[[Any, int], list[list[int]]]
    """From the model's tokenizer and the most tokens in a sample: the samples."""


@dataclass(frozen=True)
class Problem:
    """Why a plugin cannot run on this machine, and what to do about it."""

    cause: str
    fix: str
    blocks: bool = True
    """False if the plugin runs all the same, with less to offer. `doctor` shows these too."""

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@hookspec
def accel_options() -> Iterable[Option] | None:
    """The plugin's flags."""


@hookspec
def accel_checkpoint(files: ModelFiles) -> Checkpoint | None:
    """Describe a checkpoint in the plugin's format. Asked for every model, and by `inspect`."""


@hookspec
def accel_source(settings: Settings, files: ModelFiles) -> Checkpoint | None:
    """Describe a quantized checkpoint that this plugin, which is on, would quantize again.

    Its `accel_weights` then decodes the tensors, and the model is offered as a 16-bit one.
    """


@hookspec
def accel_wanted(settings: Settings) -> bool | None:
    """Whether these settings turn the plugin on, as `--plugin NAME` always does."""


@hookspec
def accel_problems(device: str) -> Iterable[Problem] | None:
    """What keeps the plugin from running on this machine. Asked at start-up and by `doctor`."""


@hookspec
def accel_variants(checkpoint: Checkpoint | None, device: str, ranks: int) -> Iterable[str] | None:
    """Flags for `sglang-accel compare` to try. A 16-bit model has no `checkpoint`."""


@hookspec
def accel_check(settings: Settings, engine: EngineInfo) -> None:
    """Raise `AccelError` if the plugin cannot serve this engine. No weights have loaded yet."""


@hookspec
def accel_calibration(settings: Settings) -> CalibrationText | None:
    """Text to run through the plugin's layers before they serve. See their `measure`."""


@hookspec
def accel_linear(
    settings: Settings, engine: EngineInfo, layer: LinearLayer
) -> LinearImplementation | LeftAlone | None:
    """Take over a linear layer, or say why not."""


@hookspec
def accel_stored_linear(
    settings: Settings, engine: EngineInfo, layer: LinearLayer
) -> StoredLinear | None:
    """Take over a quantized layer of the checkpoint that turned the plugin on."""


@hookspec
def accel_head(
    settings: Settings, engine: EngineInfo, layer: HeadLayer
) -> LinearImplementation | LeftAlone | None:
    """Take over the head. Asked only with the option `quantize_head`, which the plugin offers."""


@hookspec
def accel_experts(
    settings: Settings, engine: EngineInfo, layer: ExpertsLayer
) -> ExpertsImplementation | LeftAlone | None:
    """Take over a layer of MoE experts, or say why not.

    The plugin that serves a checkpoint is offered only the layers that are quantized in it.
    """


@hookspec
def accel_weights(
    settings: Settings,
    engine: EngineInfo,
    files: Sequence[str],
    tensors: Iterable[tuple[str, torch.Tensor]],
) -> Iterable[tuple[str, torch.Tensor | EncodedWeight]] | None:
    """The checkpoint's tensors under a 16-bit model's names, each quantized weight joined."""


@hookspec
def accel_norm(
    settings: Settings, engine: EngineInfo, layer: NormLayer
) -> NormImplementation | LeftAlone | None:
    """Take over an RMSNorm, or say why not. Its weight stays the host's."""


@hookspec
def accel_gate(
    settings: Settings, engine: EngineInfo, layer: GateLayer
) -> GateImplementation | LeftAlone | None:
    """Take over a gated activation, or say why not."""


@hookspec
def accel_warm_up(
    settings: Settings,
    engine: EngineInfo,
    linears: Sequence[LinearImplementation],
    experts: Sequence[ExpertsImplementation],
    norms: Sequence[NormImplementation],
    gates: Sequence[GateImplementation],
) -> Mapping[str, Any] | None:
    """Tune and compile for the loaded layers. Returns report keys, with counts as `Count`."""


@hookspec
def accel_overlap(
    settings: Settings, engine: EngineInfo, model: ParallelModel
) -> OverlapPlan | None:
    """Take over the communication in prefills. Asked on all ranks, after `accel_warm_up`."""
