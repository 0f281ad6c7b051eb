"""Which of SGLang's own tensors a model needs from its checkpoint, and whether each has come."""

import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch

from sglang_accel_plugins.core import architectures
from sglang_accel_plugins.errors import AccelError, abbreviated
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import head, linear
from sglang_accel_plugins.host.loading.writes import Writes
from sglang_accel_plugins.layer_types import shard_names

logger = logging.getLogger(__name__)

_INPUT_SIDE = re.compile(rf"emb|wte|wpe|{linear.ENCODERS.pattern}")
_NUMBER = re.compile(r"\.\d+(?=\.)")
# What SGLang builds for a model that has no use for it, by the start of the architecture's name.
_UNUSED = {
    "Qwen3_5|Qwen4Exp": "deepstack_merger_list",
    "GlmOcr": r"visual\.(embeddings|post_conv_layernorm)|qkv_proj\.bias",
    "FalconH1": r"\.[qk]_norm\.",
    "PaddleOCRVL": "packing_position_embedding",
}
_TEXT_ALONE = """--json-model-override-args '{"language_model_only": true}'"""
_SHOWN = 3


class Completeness:
    """Made as the model is built. Tensors that are added later are computed from these."""

    def __init__(self, model: torch.nn.Module, model_config: Any) -> None:
        self._model, self._config = model, model_config
        self._architecture = model_config.hf_config.architectures[0]
        self._is_tested = self._architecture in architectures.TESTED
        self._owners: dict[str, Any] = {
            name: model.get_submodule(linear.parent_of(name))
            for name, _ in itertools.chain(model.named_parameters(), model.named_buffers())
        }
        self._stored: set[str] = set()
        """Names without their layers' numbers, of all that a checkpoint has ever had."""
        self._copies_head = False

    def check(self, writes: Writes) -> None:
        tensors = itertools.chain(self._model.named_parameters(), self._model.named_buffers())
        self._stored |= {_in_any_layer(name) for name, own in tensors if writes.has_reached(own)}
        missing = [*self._missing_parameters(writes), *self._missing_buffers(writes)]
        if missing:
            fix = "Check that it is whole and fits the model."
            if all(linear.ENCODERS.search(name) for name in missing):
                fix += f" To serve text alone, add: {_TEXT_ALONE}"
            raise AccelError(f"The checkpoint has no {abbreviated(missing, _SHOWN)}. {fix}")

    def tie_head(self, writes: Writes, whole: bool) -> None:
        """Some of SGLang's models build a head of their own, though the config ties it."""
        if not head.is_tied(self._config):
            return
        tables = [m for m in self._model.modules() if isinstance(m, seams.EMBEDDING.get())]
        heads = [table.weight for table in tables if isinstance(table, seams.HEAD.get())]
        for own, table in itertools.product(heads, (table.weight for table in tables)):
            alike = (own.shape, own.dtype) == (table.shape, table.dtype)
            # A partial update may bring a head that the checkpoint had in another call.
            follows = alike and (whole or self._copies_head)
            if follows and writes.has_reached(table) and not writes.has_reached(own):
                own.data.copy_(table.data)
                self._copies_head = True

    def _missing_parameters(self, writes: Writes) -> Iterator[str]:
        for name, weight in self._model.named_parameters():
            if name not in self._owners or not weight.numel() or not self._is_used(name, weight):
                continue
            if writes.has_reached(weight):
                labels, edges = self._parts(name, weight)
                yield from filter(None, itertools.compress(labels, ~writes.reached(weight, edges)))
            elif _in_any_layer(name) in self._stored or not self._is_optional(name, weight):
                yield name

    def _missing_buffers(self, writes: Writes) -> Iterator[str]:
        """Most are computed. One is stored if a checkpoint has had it for any layer."""
        for name, buffer in self._model.named_buffers():
            if name in self._owners and _in_any_layer(name) in self._stored:
                computed = name.rpartition(".")[2] in self._owners[name]._non_persistent_buffers_set
                if not (computed or writes.has_reached(buffer)):
                    yield name

    def _is_used(self, name: str, weight: torch.Tensor) -> bool:
        if getattr(weight, "_skip_weight_check", False):
            return False
        if isinstance(self._owners[name], seams.HEAD.get()) and not self._config.is_generation:
            return False
        if (
            linear.ignores_own_keys_and_values(self._model, linear.parent_of(name))
            and "norm" in name
        ):
            return False
        if linear.ENCODERS.search(name):
            # With --language-only, another server runs the encoder.
            if self._config.hf_config.language_only or not self._config.is_multimodal:
                return False
        elif _NUMBER.search(name):
            return True
        # Many models build what lies before and after their layers on every pipeline stage.
        stages = seams.PARALLEL.get()()
        return bool(stages.pp_rank == (0 if _INPUT_SIDE.search(name) else stages.pp_size - 1))

    def _is_optional(self, name: str, weight: torch.Tensor) -> bool:
        """For a parameter that the checkpoint has in no layer."""
        in_encoder = linear.ENCODERS.search(name)
        for start, unused in _UNUSED.items():
            if re.match(start, self._architecture) and re.search(unused, name):
                return True
        if name.endswith(".bias") and isinstance(self._owners[name], seams.LINEAR.get()):
            # SGLang may give a block biases of zero where the model has none.
            block = _in_any_layer(linear.parent_of(linear.parent_of(name)) + ".")
            has_others = any(n.startswith(block) and n.endswith(".bias") for n in self._stored)
            switched_off = getattr(self._config.hf_text_config, "attention_bias", True) is False
            if not has_others and (in_encoder or switched_off):
                return True
        if self._is_tested:
            return False
        # Other models may have constants too, or spare norms and parts of an encoder.
        if in_encoder:
            is_spare = any(map(linear.ENCODERS.search, self._stored))
        else:
            is_standard = name.endswith((".weight", ".bias")) and not _NUMBER.search(name)
            is_spare = weight.dim() < 2 and not (is_standard or name.endswith("_scale"))
        if is_spare:
            logger.warning("The checkpoint has no %s, which is taken to be unused.", name)
        return is_spare

    def _parts(self, name: str, weight: torch.Tensor) -> tuple[list[str], list[int]]:
        """The checkpoint's tensors that make up a parameter, and their edges among its values.

        A part without a name is not needed.
        """
        owner, (layer, _, own) = self._owners[name], name.rpartition(".")
        sizes = getattr(owner, "output_partition_sizes", ())
        if isinstance(owner, seams.EXPERTS.get()) and weight.dim():
            gated = own.startswith("w13") and weight.dim() > 1 and owner.moe_runner_config.is_gated
            count = 2 if gated else 1
            labels = [f"{name} (expert {n // count})" for n in range(len(weight) * count)]
            return labels, [n * weight.numel() // len(labels) for n in range(len(labels) + 1)]
        if len(sizes) > 1 and weight.shape[:1] == (sum(sizes),) and weight.is_contiguous():
            names = shard_names(layer, len(sizes))
            # Whisper, and the encoders that are built like it, have no bias on their keys.
            spare = None if self._is_tested else f"{linear.parent_of(layer)}.k_proj.bias"
            labels = [
                f"{shard}.{own} (shard {n} of {name})" if size and f"{shard}.{own}" != spare else ""
                for n, (shard, size) in enumerate(zip(names, sizes, strict=True))
            ]
            if linear.ignores_own_keys_and_values(self._model, layer):
                labels[1:] = [""] * len(labels[1:])
            rows = itertools.accumulate(sizes, initial=0)
            return labels, [row * weight[0].numel() for row in rows]
        return [name], [0, weight.numel()]


def _in_any_layer(name: str) -> str:
    return _NUMBER.sub("", name)
