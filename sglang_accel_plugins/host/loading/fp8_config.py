"""The host's ModelOpt configuration, with the layers that a plugin serves taken out of it.

Everything else stays with the host's own methods: excluded layers, experts in plain FP8 and so on.
"""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8Config

from sglang_accel_plugins.checkpoint import Checkpoint
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams
from sglang_accel_plugins.host.layers import linear
from sglang_accel_plugins.host.layers.method import PluginMethod
from sglang_accel_plugins.host.loading import detection

_WRAPPERS = re.compile(r"^((model|language_model|backbone)\.)+")


def install() -> None:
    seams.QUANT_CONFIG.wrap(_quant_config)


def _quant_config(
    original: Callable[..., Any],
    model_config: Any,
    load_config: Any,
    packed_modules_mapping: dict[str, list[str]],
    remap_prefix: dict[str, str] | None = None,
) -> Any:
    if checkpoint := detection.served_checkpoint(model_config):
        return SharedConfig(checkpoint, packed_modules_mapping, remap_prefix or {})
    return original(model_config, load_config, packed_modules_mapping, remap_prefix)


class SharedConfig(ModelOptFp8Config):  # type: ignore[misc]
    def __init__(
        self, checkpoint: Checkpoint, fused: dict[str, list[str]], renames: dict[str, str]
    ) -> None:
        renamed = [seams.RENAME.get()(name, renames) for name in checkpoint.excluded]
        # The host refuses an FP8 cache on most CPUs, so a dry run keeps it in the model's type.
        dry = seams.RESOLVED_ARGS.get()(seams.CURRENT_ARGS.get()()).device == "cpu"
        super().__init__(True, None if dry else checkpoint.kv_cache, renamed, fused)
        self._algorithm = checkpoint.algorithm

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # The last is for the dry run.

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # The plugin has checked the GPU, and a dry run uses none.

    def get_cache_scale(self, name: str) -> None:
        """GPT-J's and the Granite hybrid's loaders ask every config for this."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        is_linear = isinstance(layer, seams.LINEAR.get() | seams.HEAD.get())
        kept = linear.kind_to_leave_quantized(layer, prefix)
        if isinstance(layer, seams.EXPERTS.get()) and layer.with_bias:
            raise AccelError(
                f"{prefix} has experts with biases, which SGLang cannot load from a ModelOpt "
                "checkpoint. Serve the original one."
            )
        if kept and any(_covers(pattern, prefix) for pattern in self.exclude_modules):
            return seams.PLAIN_METHOD.get()() if is_linear else None
        try:
            method = super().get_quant_method(layer, prefix)
        except ValueError:
            if not is_linear or kept:
                raise
            # The exclusions name only some of its shards.
            return PluginMethod(prefix, fp8_config=self)
        if method is None or type(method) is seams.PLAIN_METHOD.get():
            return method
        if is_linear and not kept:
            return PluginMethod(prefix, fp8_config=self)
        if self._algorithm != "FP8" and isinstance(layer, seams.EXPERTS.get()):
            layer._accel_needs_plugin = True  # It is offered when the 16-bit method allocates.
            return None
        if kept and self._algorithm != "FP8":
            raise AccelError(
                f"{prefix} is in {self._algorithm}. Only SGLang can serve {kept}, and it knows "
                "only plain FP8. Make that with: sglang-accel quantize MODEL OUT --algorithm FP8"
            )
        return method


def _covers(exclusion: str, layer: str) -> bool:
    """SGLang and transformers nest a model differently, as in `visual` and `model.visual`."""
    return fnmatchcase(_WRAPPERS.sub("", layer), _WRAPPERS.sub("", exclusion))
