"""Which of a model's layers can be offered to plugins."""

import re
from collections.abc import Iterator

import torch

from sglang_accel_plugins.host import seams

_READ_DIRECTLY = "the host reads this weight itself"
_BY_NAME = {
    "MoE experts stay 16-bit": re.compile(r"(^|\.)experts\."),
    "image and audio encoders stay 16-bit": re.compile(r"vision|visual|audio|projector|resampler"),
    # Convolutions that are stored as linear layers, and the part of latent attention that the
    # host folds into its queries.
    _READ_DIRECTLY: re.compile(r"(conv1d|kv_b_proj)$"),
}


def reason_to_withhold(layer: torch.nn.Module, name: str) -> str | None:
    """Why one of the host's linear layers has to stay the host's, if it has to."""
    for reason, pattern in _BY_NAME.items():
        if pattern.search(name):
            return reason
    if isinstance(layer, seams.REPLICATED_LINEAR.get()):
        return "routers and other unsharded projections stay 16-bit"
    if type(layer.quant_method) is not seams.PLAIN_METHOD.get():
        return "already quantized by the host"
    return None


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
