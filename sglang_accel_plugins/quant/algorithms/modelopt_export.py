"""Make a checkpoint with NVIDIA ModelOpt. Serving never imports this."""

import contextlib
import copy
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as quantization
import safetensors
import torch
import transformers
from huggingface_hub import snapshot_download
from modelopt.torch.export import export_hf_checkpoint
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from sglang_accel_plugins import AccelError, ModelFiles
from sglang_accel_plugins.errors import explain
from sglang_accel_plugins.quant.formats.modelopt import BLOCKS, PER_TOKEN, STATIC, checked_scale
from sglang_accel_plugins.utils.files import write_json

_RECIPES = {
    STATIC: quantization.FP8_DEFAULT_CFG,
    PER_TOKEN: quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    BLOCKS: quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
}
# Text does not reach these, so they cannot be calibrated. ModelOpt knows only some of their names.
_ENCODERS = ("*vision*", "*visual*", "*audio*", "*projector*")
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.py"]
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    files: ModelFiles
    trust_remote_code: bool
    dtype: str

    def load(self, architecture: str | None, device: str | None) -> tuple[Any, Any]:
        """The model, spread over all GPUs or on the CPU, and its tokenizer."""
        if device == "cuda" and not torch.cuda.is_available():
            raise AccelError("No NVIDIA GPU was found. Use --device cpu.")
        place = "auto" if device != "cpu" and torch.cuda.is_available() else None
        name, revision = self.files.model, self.files.revision
        shared: Any = {"revision": revision, "trust_remote_code": self.trust_remote_code}
        models: Any = transformers.AutoModelForCausalLM
        if architecture in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values():
            models = transformers.AutoModelForImageTextToText
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **shared)
            model, found = models.from_pretrained(
                name, dtype=self.dtype, device_map=place, output_loading_info=True, **shared
            )
            if not self.files.is_local:  # ModelOpt copies the processor's files only from a folder.
                folder = snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES)
                model.config.name_or_path = folder
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise AccelError(f"Cannot load {name}: {' '.join(str(error).split())}") from None
        if architecture not in (None, type(model).__name__):
            raise AccelError(
                f"transformers loads {name} as {type(model).__name__}, so the result would not be "
                f"a {architecture}."
            )
        if missing := sorted(found["missing_keys"]):  # transformers has filled them at random.
            raise AccelError(f"{name} has no {missing[0]}. Check that it is whole.")
        for own, weight in model.named_parameters():
            if not weight.is_meta and not weight.isfinite().all():
                raise AccelError(f"{own} of {name} holds NaN or infinite values.")
        return model, tokenizer


def check_room(model: Any, folder: Path) -> None:
    """No weight takes less than a byte."""
    needed, free = model.num_parameters(), shutil.disk_usage(folder).free
    if free < needed:
        raise OSError(f"it needs over {needed / 2**20:,.1f} MiB, and {free / 2**20:,.1f} are free")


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

    with _failing_as("Calibration failed"), torch.no_grad():
        quantization.quantize(model, recipe, run)


def write(model: Any, tokenizer: Any, folder: Path) -> None:
    """Export, and refuse a result that serving would refuse."""
    with _failing_as(f"Cannot write the checkpoint in {folder.parent}"), torch.no_grad():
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


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """The libraries each have their own exception for a full disk or a model that they lack."""
    try:
        yield
    except Exception as error:
        raise AccelError(f"{what}: {' '.join(explain(error).split())}") from None
