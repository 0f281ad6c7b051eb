"""Which of a model's layers can be offered to plugins."""

import re
from collections.abc import Iterator

import torch

from sglang_accel_plugins.host import seams

_EXPERTS = "MoE experts"
_BY_NAME = {
    _EXPERTS: re.compile(r"(^|\.)experts\."),
    "image and audio encoders": re.compile(r"vision|visual|audio|projector|resampler"),
    # Convolutions that are stored as linear layers, and the part of latent attention that the
    # host folds into its queries.
    "weights that the host reads itself": re.compile(r"(conv1d|kv_b_proj)$"),
}


def _kind_to_leave(linear: torch.nn.Module, name: str) -> str | None:
    for kind, pattern in _BY_NAME.items():
        if pattern.search(name):
            return kind
    if isinstance(linear, seams.REPLICATED_LINEAR.get()):
        return "routers and other unsharded projections"
    return None


def reason_to_withhold(layer: torch.nn.Module, name: str) -> str | None:
    """Why one of the host's linear layers has to stay the host's, if it has to."""
    if type(layer.quant_method) is not seams.PLAIN_METHOD.get():
        return "already quantized"
    kind = _kind_to_leave(layer, name)
    return kind and f"{kind} stay 16-bit"


def kind_to_leave_quantized(layer: torch.nn.Module, name: str) -> str | None:
    """What a quantized layer is, if only the host's own method can serve it."""
    if isinstance(layer, seams.EXPERTS.get()):
        return _EXPERTS
    if isinstance(layer, seams.HEAD.get()):
        resolved = seams.RESOLVED_ARGS.get()(seams.CURRENT_ARGS.get()())
        return "heads that a draft model shares" if resolved.speculative_algorithm else None
    return _kind_to_leave(layer, name) if isinstance(layer, seams.LINEAR.get()) else None


def ignores_own_keys_and_values(model: torch.nn.Module, name: str) -> bool:
    """Some Gemma layers use an earlier layer's, so their checkpoints hold only the query part."""
    parent, _, own = name.rpartition(".")
    return own == "qkv_proj" and getattr(model.get_submodule(parent), "is_kv_shared_layer", False)


def other_weights(model: torch.nn.Module) -> Iterator[str]:
    """A reason for each matrix product in the model that is not a linear layer of the host."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, seams.EXPERTS.get()):
            yield "MoE experts stay 16-bit"
        elif isinstance(module, seams.EMBEDDING.get()) or name.endswith("lm_head"):
            yield "the embedding and the head stay 16-bit"
        elif isinstance(module, torch.nn.Linear):
            yield "a plain torch.nn.Linear, which the host does not let us replace"
