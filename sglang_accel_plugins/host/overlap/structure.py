"""Which models can overlap their communication, and how their layers are described to a plugin."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.overlap_types import ParallelLinear


def find_decoder(plugin: str, model: torch.nn.Module) -> Any:
    """The stack of decoder layers. Raises if its structure does not allow sequence parallelism."""
    decoder = getattr(model, "model", None)
    if fault := next(_faults(model, decoder), None):
        raise AccelError(
            f"The {plugin} plugin cannot serve {type(model).__name__}: {fault}. It serves dense "
            "text models that are built like Llama, Mistral, Qwen2 and Qwen3."
        )
    return decoder


def linears_of(block: torch.nn.Module) -> list[tuple[str, Any]]:
    kinds = (seams.LINEAR.get(), torch.nn.Linear)
    return [(name, module) for name, module in block.named_modules() if isinstance(module, kinds)]


def _faults(model: torch.nn.Module, decoder: Any) -> Iterator[str]:
    blocks = list(getattr(decoder, "layers", ()))
    if not blocks or not all(hasattr(b, "attn_boundary") for b in blocks):
        yield "its layers do their own communication, not through SGLang's layer boundaries"
    if not {"positions", "forward_batch"} <= set(inspect.signature(decoder.forward).parameters):
        yield "its decoder takes other arguments"
    if any(isinstance(module, seams.EXPERTS.get()) for module in model.modules()):
        yield "it has MoE experts"
    for block in blocks:
        if [_gathers(linear) for _, linear in linears_of(block)] != [True, False, True, False]:
            yield "a decoder layer has other GEMMs than those of one attention and one MLP"
    if len(linears_of(decoder)) != 4 * len(blocks) or any(
        isinstance(linear, seams.LINEAR.get()) and not name.startswith("model.")
        for name, linear in linears_of(model)
    ):
        yield "it has GEMMs outside its decoder layers"


def _gathers(linear: Any) -> bool | None:
    """True if column-parallel, False if row-parallel, None if unsharded or it communicates."""
    if (
        getattr(getattr(linear, "tp_group", None), "world_size", 1)
        != seams.PARALLEL.get()().tp_size
    ):
        return None
    if isinstance(linear, seams.COLUMN_LINEAR.get()) and not linear.gather_output:
        return True
    if isinstance(linear, seams.ROW_LINEAR.get()) and not linear.reduce_results:
        return False
    return None


def describe(name: str, linear: Any, dtype: torch.dtype) -> ParallelLinear:
    gathers, method = bool(_gathers(linear)), linear.quant_method
    biased = linear.bias is not None and not linear.skip_bias_add
    bias = linear.bias if biased and (gathers or seams.PARALLEL.get()().tp_rank == 0) else None
    return ParallelLinear(
        name,
        gathers,
        linear.input_size if gathers else linear.input_size_per_partition,
        functools.partial(_multiply, linear, bias, dtype),
        biased,
        bias,
        weight=linear.weight if type(method) is seams.PLAIN_METHOD.get() else None,
        fp8=getattr(method, "static_fp8", lambda: None)(),
    )


def _multiply(linear: Any, bias: torch.Tensor | None, dtype: torch.dtype, x: torch.Tensor) -> Any:
    method = linear.quant_method
    if (
        x.dtype == torch.float8_e4m3fn
        and (scale := seams.FUSED_INPUT_SCALE.get()(linear)) is not None
    ):
        return method.apply(linear, (x, scale, dtype), bias)  # As the host's fused norm gives it.
    return getattr(method, "apply_whole", method.apply)(linear, x, bias)
