"""The host's settings that overlapped communication cannot be combined with."""

from collections.abc import Callable
from typing import Any

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.settings import flag_of


def _is_split(size: int | None) -> bool:
    return (size or 1) > 1


# Settings that move tokens between ranks or read the hidden states between layers, each with a
# test of whether it is on. Some exist in only one version of SGLang.
_OTHER_MODES: dict[str, Callable[[Any], bool]] = {
    "pp_size": _is_split,
    "enable_dp_attention": bool,
    "attn_dp_size": _is_split,
    "attn_cp_size": _is_split,
    "dcp_size": _is_split,
    "moe_dense_tp_size": bool,
    "enable_layernorm_sp": bool,
    "enable_attn_tp_input_scattered": bool,
    "enable_two_batch_overlap": bool,
    "enable_quant_communications": bool,
    "enable_pdmux": bool,
    "enable_lora": bool,
    "lora_paths": bool,
    "speculative_algorithm": bool,
    "dllm_algorithm": bool,
    "enable_return_aux_hidden_states": bool,
    "training_free_loop": bool,
    "cpu_offload_gb": lambda size: (size or 0) > 0,
    "offload_group_size": lambda size: (size or 0) > 0,
}


def check(plugin: str, resolved: Any) -> None:
    if resolved.tp_size < 2:
        raise AccelError(
            f"The {plugin} plugin hides communication between GPUs, and with --tp 1 there is none. "
            "Use --tp 2 or more, or start without the plugin."
        )
    for field, is_on in _OTHER_MODES.items():
        if is_on(getattr(resolved, field, None)):
            raise AccelError(
                f"The {plugin} plugin cannot be combined with {flag_of(field)}. Drop one of them."
            )
    if resolved.nnodes > 1:
        raise AccelError(f"The {plugin} plugin needs all ranks on one node, not --nnodes.")
