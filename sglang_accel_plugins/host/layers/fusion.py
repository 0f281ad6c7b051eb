"""Let a quantized layer take over the norm before it, or the activation after it.

The plugin may then pass values on in FP8. That is right only where nothing else reads them, so it
is done only in the decoder layers whose code we know.
"""

from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm

from sglang_accel_plugins.host.layers.method import PluginMethod
from sglang_accel_plugins.layer_types import LinearImplementation, Norm, StoredLinear

# A decoder layer's class, its attention's and its MLP's.
_KNOWN_LAYERS = {
    ("llama.LlamaDecoderLayer", "llama.LlamaAttention", "llama.LlamaMLP"),
    ("qwen2.Qwen2DecoderLayer", "qwen2.Qwen2Attention", "qwen2.Qwen2MLP"),
    ("qwen3.Qwen3DecoderLayer", "qwen3.Qwen3Attention", "qwen2.Qwen2MLP"),
}
# These do nothing with the result of qkv_proj but split it.
_ONLY_SPLIT_QKV = ("llama.LlamaAttention", "qwen2.Qwen2Attention")
# With these, the host moves a norm's result between ranks on its way into the layer.
_SWITCHES = ("enable_dp_attention", "enable_layernorm_sp", "enable_attn_tp_input_scattered")
_SIZES = ("attn_dp_size", "attn_cp_size")


class FusedNorm(RMSNorm):  # type: ignore[misc]
    """What one of the host's norms becomes. Other modules refer to it, so it changes class."""

    fused: Norm

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None = None,
        post_residual_addition: torch.Tensor | None = None,
    ) -> Any:
        if residual is None:
            return self.fused(x, None, self.weight, self.variance_epsilon)[0]
        if post_residual_addition is not None:
            residual = residual + post_residual_addition
        return self.fused(x, residual, self.weight, self.variance_epsilon)


def fuse(model: torch.nn.Module, resolved: Any) -> None:
    norms_are_local = not (
        any(getattr(resolved, switch, False) for switch in _SWITCHES)
        or any((getattr(resolved, size, 1) or 1) > 1 for size in _SIZES)
        or resolved.moe_dense_tp_size
    )
    layer: Any
    for layer in list(model.modules()):
        parts = (layer, getattr(layer, "self_attn", None), getattr(layer, "mlp", None))
        if tuple(map(_class_name, parts)) not in _KNOWN_LAYERS:
            continue
        qkv = _implementation(layer.self_attn.qkv_proj)
        gate_up, down = map(_implementation, (layer.mlp.gate_up_proj, layer.mlp.down_proj))
        if norms_are_local:
            _fuse_norm(layer.input_layernorm, qkv)
            _fuse_norm(layer.post_attention_layernorm, gate_up)
            if isinstance(qkv, StoredLinear) and _class_name(layer.self_attn) in _ONLY_SPLIT_QKV:
                layer.self_attn.qkv_proj.quant_method.returns_shards = True
        if gate_up and down and gate_up.fuse_gate(down):
            layer.mlp.act_fn = torch.nn.Identity()


def _class_name(part: object) -> str:
    return f"{type(part).__module__}.{type(part).__name__}".removeprefix("sglang.srt.models.")


def _implementation(linear: Any) -> LinearImplementation | None:
    method = linear.quant_method
    is_whole = isinstance(method, PluginMethod) and not method.unquantized
    return method.implementation if is_whole else None


def norm_variant(norm: Any) -> str | None:
    """How one of the host's `RMSNorm`s departs from the plain formula, if it does."""
    if norm.fp32_residual or norm.override_orig_dtype:
        return "an fp32 residual, or a result of another type"
    if norm.variance_size_override:
        return "a variance over part of the row"
    if norm.cast_x_before_out_mul:
        return "a rounding before the weight"
    return None


def _fuse_norm(norm: Any, linear: LinearImplementation | None) -> None:
    plain = type(norm) is RMSNorm and norm.has_weight and not norm_variant(norm)
    fused = linear.fuse_norm() if plain and linear else None
    if fused is not None:
        norm.__class__, norm.fused = FusedNorm, fused
