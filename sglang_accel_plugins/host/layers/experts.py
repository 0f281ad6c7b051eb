"""Which layers of MoE experts can be offered to plugins, and what they compute."""

import re
from typing import Any

import torch

from sglang_accel_plugins.expert_types import ExpertActivation, ExpertsLayer
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import lora
from sglang_accel_plugins.settings import flag_of

# These move experts' weights, or wrap the method that computes with them.
_NEED_HOST_EXPERTS = ("enable_eplb", "elastic_ep_backend", "enable_paged_experts", "kt_weight_path")
_READ_BY_MODEL = ("Beam", "Ergo", "Inkling", "KimiK3")
LORA = "LoRA on them"
_MLP_TARGETS = re.compile(r"all|gate|up_|down_|w[123]|expert|fc")


def obstacle(module: Any, has_bias: bool, loads_all_at_once: bool) -> str | None:
    """What keeps a `FusedMoE` with the host. It follows "with" in a sentence."""
    arguments, config = seams.CURRENT_ARGS.get()(), module.moe_runner_config
    resolved = seams.RESOLVED_ARGS.get()(arguments)
    architecture = seams.MODEL_CONFIG.get()(arguments).hf_config.architectures[0]
    all_to_all = seams.ALL_TO_ALL.get()()
    alternates = config.gemm1_alpha is not None and config.gate_up_interleaved
    obstacles = {
        f"--moe-a2a-backend {all_to_all.value}": not all_to_all.is_none(),
        **{flag_of(flag): getattr(resolved, flag) for flag in _NEED_HOST_EXPERTS},
        "--dwdp-size": resolved.dwdp_size > 1,
        LORA: _has_lora(resolved),
        f"SGLang's code for {architecture}": architecture.startswith(_READ_BY_MODEL)
        or type(module) is not seams.EXPERTS.get()
        or config.no_combine
        or (config.apply_router_weight_on_input and config.routed_scaling_factor not in (None, 1))
        or alternates != loads_all_at_once
        or (has_bias and not alternates),
        f"this model's form of {config.activation}": _activation(config) is None,
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)


def _has_lora(resolved: Any) -> bool:
    """Adapters that target only attention leave the experts alone."""
    has_runner = seams.MOE_RUNNER.get()().value.startswith("lora")
    return has_runner or lora.may_target(resolved, _MLP_TARGETS)


def _activation(config: Any) -> ExpertActivation | None:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if (name, config.is_gated) == ("silu", True) and (alpha is None) == (limit is None):
        is_usual = config.gemm1_beta in (None, 1)
        return (
            ExpertActivation(name, True, alpha, limit or config.swiglu_limit) if is_usual else None
        )
    is_plain = (alpha, limit, config.swiglu_limit) == (None, None, None)
    is_known = name in ("silu", "gelu", "gelu_tanh", "relu2")
    return ExpertActivation(name, config.is_gated) if is_plain and is_known else None


def describe(module: Any, intermediate: int, has_bias: bool) -> ExpertsLayer:
    """`intermediate` is that of all ranks, without the padding that some runners add."""
    config, device = module.moe_runner_config, torch.empty(0).device
    activation = _activation(config)
    assert activation is not None
    return ExpertsLayer(
        name=module.layer_name,
        experts=module.num_local_experts,
        all_experts=module.num_experts,
        top_k=module.top_k or 1,
        hidden=module.hidden_size,
        intermediate=intermediate // module.moe_tp_size,
        dtype=module.params_dtype,
        device=device,
        activation=activation,
        # On a CPU, models multiply by it themselves.
        scale=1.0 if device.type == "cpu" else float(config.routed_scaling_factor or 1),
        weighs_early=config.apply_router_weight_on_input,
        has_bias=has_bias,
    )
