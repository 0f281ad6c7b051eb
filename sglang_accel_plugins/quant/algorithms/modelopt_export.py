"""Make a checkpoint with NVIDIA ModelOpt. Serving never imports this."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as quantization
import safetensors
import torch
from modelopt.torch.export import export_hf_checkpoint
from tqdm import tqdm

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.quant.algorithms.source import failing_as
from sglang_accel_plugins.quant.formats.modelopt import BLOCKS, PER_TOKEN, STATIC, checked_scale
from sglang_accel_plugins.utils.files import write_json

_RECIPES = {
    STATIC: quantization.FP8_DEFAULT_CFG,
    PER_TOKEN: quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    BLOCKS: quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
}
# Text does not reach these, so they cannot be calibrated. ModelOpt knows only some of their names.
_ENCODERS = ("*vision*", "*visual*", "*audio*", "*projector*")
_INDEX = "model.safetensors.index.json"


def calibrate(model: Any, algorithm: str, kv_cache: bool, samples: Sequence[list[int]]) -> None:
    """Turn `model` into ModelOpt's simulation of the checkpoint."""
    recipe = copy.deepcopy(_RECIPES[algorithm])
    if kv_cache:
        recipe["quant_cfg"] += copy.deepcopy(quantization.FP8_KV_CFG["quant_cfg"])
    recipe["quant_cfg"] += [{"quantizer_name": name, "enable": False} for name in _ENCODERS]
    if algorithm != STATIC and not kv_cache:
        samples = samples[:1]  # Only weights have stored scales, and those depend on no text.

    def run(model: Any) -> None:
        for tokens in tqdm(samples, desc="Calibrating", unit="sample"):
            model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False)

    with failing_as("Calibration failed"), torch.no_grad():
        quantization.quantize(model, recipe, run)


def write(model: Any, tokenizer: Any, folder: Path) -> None:
    """Export, and refuse a result that serving would refuse."""
    with failing_as(f"Cannot write the checkpoint in {folder.parent}"), torch.no_grad():
        export_hf_checkpoint(model, export_dir=folder)
        tokenizer.save_pretrained(folder)
    places = {}
    for file in folder.glob("model*.safetensors"):
        with safetensors.safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is no dict)
                places[name] = file.name
                if name.endswith((".weight_scale", ".input_scale", ".k_scale", ".v_scale")):
                    scale = tensors.get_tensor(name)
                    checked_scale(f"ModelOpt's {name}", scale, tuple(scale.shape))
    if not any(name.endswith(".weight_scale") for name in places):
        raise AccelError("ModelOpt found no layer of this model to quantize.")
    if not (folder / _INDEX).exists():  # Without one, SGLang loads an adapter beside it too.
        write_json(folder / _INDEX, {"metadata": {}, "weight_map": places})
