"""Make a checkpoint with NVIDIA ModelOpt. Serving never imports this."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as quantization
import safetensors
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from tqdm import tqdm

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.modelopt_fp8 import scales
from sglang_accel_plugins.modelopt_fp8.config import BLOCKS, PER_TOKEN, STATIC

_RECIPES = {
    STATIC: quantization.FP8_DEFAULT_CFG,
    PER_TOKEN: quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    BLOCKS: quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
}


@dataclass(frozen=True)
class Source:
    model: str
    revision: str | None
    trust_remote_code: bool
    dtype: str

    def load(self, device: str | None) -> tuple[Any, Any]:
        """The model, spread over all GPUs or on the CPU, and its tokenizer."""
        if device == "cuda" and not torch.cuda.is_available():
            raise AccelError("No NVIDIA GPU was found. Use --device cpu.")
        place = "auto" if device != "cpu" and torch.cuda.is_available() else None
        shared: Any = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        models: Any = transformers.AutoModelForCausalLM
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.model, **shared)
            model, found = models.from_pretrained(
                self.model, dtype=self.dtype, device_map=place, output_loading_info=True, **shared
            )
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise AccelError(f"Cannot load {self.model}: {' '.join(str(error).split())}") from None
        if missing := sorted(found["missing_keys"]):  # transformers has filled them at random.
            raise AccelError(f"{self.model} has no {missing[0]}. Check that it is whole.")
        return model, tokenizer


def calibrate(model: Any, algorithm: str, kv_cache: bool, samples: Sequence[list[int]]) -> None:
    """Turn `model` into ModelOpt's simulation of the checkpoint."""
    recipe = copy.deepcopy(_RECIPES[algorithm])
    if kv_cache:
        recipe["quant_cfg"] += copy.deepcopy(quantization.FP8_KV_CFG["quant_cfg"])
    if algorithm != STATIC and not kv_cache:
        samples = samples[:1]  # Only weights have stored scales, and those depend on no text.

    def run(model: Any) -> None:
        for tokens in tqdm(samples, desc="Calibrating", unit="sample"):
            model(torch.tensor([tokens], device=model.device), use_cache=False)

    with torch.no_grad():
        quantization.quantize(model, recipe, run)


def write(model: Any, tokenizer: Any, folder: Path) -> None:
    """Export, and refuse a result that serving would refuse."""
    with torch.no_grad():
        export_hf_checkpoint(model, export_dir=folder)
    tokenizer.save_pretrained(folder)
    count = 0
    for file in folder.glob("*.safetensors"):
        with safetensors.safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is no dict)
                if name.endswith((".weight_scale", ".input_scale", ".k_scale", ".v_scale")):
                    scale = tensors.get_tensor(name)
                    scales.checked(f"ModelOpt's {name}", scale, tuple(scale.shape))
                    count += 1
    if not count:
        raise AccelError("ModelOpt found no layer of this model to quantize.")
