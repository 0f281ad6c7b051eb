"""Which of a model's norms and gated activations can be offered to plugins."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import fusion
from sglang_accel_plugins.host.layers.linear import parent_of
from sglang_accel_plugins.host.layers.norm_act_calls import GateCall, NormCall
from sglang_accel_plugins.layer_types import GateLayer, NormLayer

KINDS = (NormLayer, GateLayer)
Kind = type[NormLayer] | type[GateLayer]

_NORMS = (seams.NORM, seams.GEMMA_NORM, seams.GEMMA_3_NORM, seams.GEMMA_4_NORM)
_GATES = (seams.SILU_GATE, seams.GELU_GATE)
_CODE = ("forward", "forward_native", "forward_cuda")


def check_has_some(model: torch.nn.Module, active: ActivePlugins) -> None:
    """Fail before the weights load if no norm or activation of the model can be offered."""
    if all(isinstance(layer, str) for *_, layer in _find(model)):
        hand_over(model, active)  # Records the reasons, for the error message.
        active.check_each_took_some(*KINDS)


def hand_over(model: torch.nn.Module, active: ActivePlugins) -> None:
    """Offer the norms and activations. Call after loading, when it is known which are fused."""
    for module, kind, layer in _find(model):
        if isinstance(layer, str):
            active.withhold(layer, kind)
        elif implementation := active.offer(layer):
            (NormCall if kind is NormLayer else GateCall)(module, implementation).install()


def _find(model: torch.nn.Module) -> Iterator[tuple[Any, Kind, NormLayer | GateLayer | str]]:
    """Each norm and gate, with its description or the reason why it cannot be offered."""
    norms, gates = (tuple(seam.get() for seam in group) for group in (_NORMS, _GATES))
    for name, module in model.named_modules():
        parent, own = model.get_submodule(parent_of(name)), type(module).__name__
        if isinstance(module, norms) or "RMSNorm" in own:
            yield module, NormLayer, _obstacle(module, norms) or _norm(name, module, parent)
        elif isinstance(module, gates) or own.endswith("AndMul"):
            yield module, GateLayer, _obstacle(module, gates) or _gate(name, module, parent)


def _obstacle(module: Any, known: tuple[type, ...]) -> str | None:
    own = type(module)
    if own is fusion.FusedNorm:
        return "fused into the quantized layer after it"
    base = next((base for base in known if isinstance(module, base)), None)
    if not base or any(getattr(own, name) is not getattr(base, name) for name in _CODE):
        return f"{own.__name__} has code of its own"
    if seams.FORCED_BACKEND.get()():
        return "SGLANG_FORCE_FUSED_OP_BACKEND is set"
    if module._forward_method == module.forward_native:
        return "the model asks for SGLang's PyTorch code"
    return None


def _norm(name: str, norm: Any, parent: Any) -> NormLayer | str:
    if isinstance(norm, seams.NORM.get()):
        if variant := fusion.norm_variant(norm):
            return f"a norm with {variant}"
        if seams.FUSED_INPUT_SCALE.get()(norm._quant_linear) is not None:
            return "SGLang fuses it with FP8 quantization"
        if name.endswith((".q_norm", ".k_norm")) and _fuses_q_and_k(parent):
            return "SGLang has one kernel for the q and k norms"
        epsilon, shift = norm.variance_epsilon, 0
    elif isinstance(norm, seams.GEMMA_4_NORM.get()):
        epsilon, shift = norm.eps, norm.scale_shift if norm.with_scale else 0
    elif isinstance(norm, seams.GEMMA_3_NORM.get()):
        epsilon, shift = norm.eps, 1
    else:
        epsilon, shift = norm.variance_epsilon, 1
    if shift not in (0, 1):
        return f"a norm that adds {shift} to its weight"
    return NormLayer(name, len(norm.weight), float(epsilon), bool(shift), norm.weight.dtype)


def _fuses_q_and_k(attention: Any) -> bool:
    """Whether the model uses a fused QK norm, which on a GPU bypasses both norm modules."""
    names = vars(sys.modules[type(attention).__module__])
    return "apply_qk_norm" in names or "apply_qk_norm_rope" in names


def _gate(name: str, gate: Any, parent: Any) -> GateLayer | str:
    if getattr(getattr(parent, "activation_quant", None), "enabled", False):
        return "SGLang fuses it with FP8 quantization"
    if isinstance(gate, seams.SILU_GATE.get()):
        return GateLayer(name, "silu")
    return GateLayer(name, "gelu_tanh" if gate.approximate == "tanh" else "gelu")
