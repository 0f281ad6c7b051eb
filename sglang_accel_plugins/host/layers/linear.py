"""Which of a model's layers can be offered to plugins."""

import re
from collections.abc import Iterator

import torch

from sglang_accel_plugins.host import seams

ENCODERS = re.compile(r"vision|visual|audio|projector|resampler")
_EXPERTS, _READ = "MoE experts", "weights that the host reads itself"
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_BY_NAME = {
    "experts that are separate layers": re.compile(r"(^|\.)experts\."),
    "image and audio encoders": ENCODERS,
    # Convolutions that are stored as linear layers, the part of latent attention that the host
    # folds into its queries, and DeepSeek V4's grouped output projection.
    _READ: re.compile(r"(conv1d|kv_b_proj|(^|\.)wo_a)$"),
}
# The same for names that other models use too, by the start of the architecture's name.
_READ_BY_MODEL = {
    "KimiK3": re.compile(r"\.shared_experts\.|\.(b|f_b|o)_proj$"),
    "MiMoV2": re.compile(r"\.o_proj$"),
    "Inkling": re.compile(r"\.kvqr$"),
}


def parent_of(name: str) -> str:
    """The name of the module that holds a module or a tensor."""
    return name.rpartition(".")[0]


def layer_number(name: str) -> int:
    """Of the decoder layer that a tensor belongs to, or -1."""
    found = _LAYER.search(name)
    return int(found[1]) if found else -1


def _kind_to_leave(linear: torch.nn.Module, name: str) -> str | None:
    for kind, pattern in _BY_NAME.items():
        if pattern.search(name):
            return kind
    config = seams.MODEL_CONFIG.get()(seams.CURRENT_ARGS.get()()).hf_config
    for start, pattern in _READ_BY_MODEL.items():
        if pattern.search(name) and any(each.startswith(start) for each in config.architectures):
            return _READ
    if isinstance(linear, seams.REPLICATED_LINEAR.get()):
        return "routers and other unsharded projections"
    return None


def emptied_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters whose values a plugin holds."""
    for name, module in model.named_modules():
        if hasattr(getattr(module, "quant_method", None), "implementation"):
            for own, weight in module.named_parameters(name, recurse=False):
                if own.endswith("weight") and not weight.numel():
                    yield own, weight


def reason_to_withhold(layer: torch.nn.Module, name: str) -> str | None:
    """Why one of the host's linear layers has to stay the host's, if it has to."""
    if type(layer.quant_method) is not seams.PLAIN_METHOD.get():
        return "already quantized"
    return reason_by_name(layer, name)


def reason_by_name(layer: torch.nn.Module, name: str) -> str | None:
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
    """Some Gemma layers use an earlier layer's, so their checkpoints hold only the query part.

    `name` is that of one of the attention's modules.
    """
    parent, _, own = name.rpartition(".")
    shares = getattr(model.get_submodule(parent), "is_kv_shared_layer", False)
    return shares and own in ("qkv_proj", "k_norm", "v_norm")


def is_head(name: str, module: torch.nn.Module) -> bool:
    """A tied head may be the embedding itself, under a second name."""
    return isinstance(module, seams.HEAD.get()) or name.endswith("lm_head")


def other_weights(model: torch.nn.Module, without_head: bool) -> Iterator[str]:
    """A reason for each GEMM in the model that is neither a linear layer nor experts."""
    for name, module in model.named_modules(remove_duplicate=False):
        if is_head(name, module) or isinstance(module, seams.EMBEDDING.get()):
            if not without_head:
                yield "the embedding and the head stay 16-bit"
            elif not is_head(name, module):
                yield "the embedding stays 16-bit"
        elif isinstance(module, torch.nn.Linear):
            yield "a plain torch.nn.Linear, which the host does not let us replace"
