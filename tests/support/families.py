"""One small model for each way in which the host builds norms and activations."""

import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import models

_HEADS = {"head_dim": 64, "pad_token_id": None}
_GEMMA = _HEADS | {"query_pre_attn_scalar": 64}
# The config, and the norms that the plugin takes in its two layers.
FAMILIES = {
    "llama": (transformers.LlamaConfig, {}, 5),
    "internlm2": (transformers.LlamaConfig, {}, 5),
    "qwen3": (transformers.Qwen3Config, _HEADS, 5),
    "gemma": (transformers.GemmaConfig, _HEADS, 5),
    "gemma3": (transformers.Gemma3TextConfig, _GEMMA, 13),
}
_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "self_attn.q_proj": "attention.wqkv",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def save(family, folder):
    """Returns the transformers model that computes the same."""
    config, changes, _ = FAMILIES[family]
    model = models.build(config(**models.SMALL | changes)).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight += 0.3 * torch.randn_like(weight)
    models.save(model, folder)
    if family == "gemma":  # SGLang runs it with the exact GELU, whatever the config says.
        for layer in model.model.layers:
            layer.mlp.act_fn = torch.nn.GELU()
    if family == "internlm2":
        _rewrite_as_internlm2(model, Path(folder))
    return model


def _rewrite_as_internlm2(llama, folder):
    """It is Llama under other names, with q, k and v in one matrix, grouped by key head."""
    weights, groups = llama.state_dict(), llama.config.num_key_value_heads
    for name in [name for name in weights if "q_proj" in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name] = torch.cat([p.unflatten(0, (groups, -1)) for p in parts], 1).flatten(0, 1)
    old = re.compile("|".join(_INTERNLM2_NAMES))
    weights = {old.sub(lambda m: _INTERNLM2_NAMES[m[0]], name): w for name, w in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["InternLM2ForCausalLM"]
    (folder / "config.json").write_text(json.dumps(config))
