"""Find a model's head, and have a plugin compute its logits."""

import re
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod

from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import linear, lora
from sglang_accel_plugins.layer_types import LinearImplementation

_LORA_TARGETS = re.compile(r"all|lm_head|output|unembed")


class HeadMethod(UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """The host calls `apply` for logits. A tied embedding keeps the inherited lookup."""

    def __init__(self, implementation: LinearImplementation) -> None:
        self.implementation = implementation

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.implementation.apply(x.to(layer.weight.dtype), bias)


def is_tied(model_config: Any) -> bool:
    configs = (model_config.hf_config, model_config.hf_text_config)
    return any(getattr(config, "tie_word_embeddings", False) for config in configs)


def find(model: torch.nn.Module, model_config: Any) -> dict[str, Any]:
    """The modules that have the head's weight, by name. Empty unless there is one such weight."""
    tables: dict[str, Any] = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, seams.EMBEDDING.get() | torch.nn.Embedding)
    }
    heads = [module for name, module in tables.items() if linear.is_head(name, module)]
    if not heads and is_tied(model_config):
        heads = [module for name, module in tables.items() if name.endswith("embed_tokens")]
    weights = {id(getattr(module, "weight", None)) for module in heads}
    same = {name: m for name, m in tables.items() if id(getattr(m, "weight", None)) in weights}
    return same if len(weights) == 1 else {}


def obstacle(model: torch.nn.Module, model_config: Any, modules: dict[str, Any]) -> str | None:
    """What keeps the head with the host. It follows "since" in a sentence."""
    resolved = seams.RESOLVED_ARGS.get()(seams.CURRENT_ARGS.get()())
    usual = seams.LOGITS.get()
    processors = [module for module in model.modules() if isinstance(module, usual)]
    obstacles = {
        "the model computes no logits": not model_config.is_generation,
        f"SGLang's code for {type(model).__name__} uses it directly": not modules
        or {type(each) for each in processors} != {usual},
        "the checkpoint's config gives it another type": any(
            each.weight.dtype != model_config.dtype for each in modules.values()
        ),
        "logits in fp32 were asked for": any(
            each.use_fp32_lm_head or each.use_fp32_lm_head_output for each in processors
        ),
        "a draft model may share it": resolved.speculative_algorithm,
        "LoRA targets it": lora.may_target(resolved, _LORA_TARGETS),
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)
