"""The 16-bit model that `sglang-accel quantize` starts from, under transformers."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from sglang_accel_plugins import AccelError, ModelFiles
from sglang_accel_plugins.errors import explain

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.py"]


def choose_device(asked: str | None) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise AccelError("No NVIDIA GPU was found. Use --device cpu.")
    return asked or ("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Source:
    files: ModelFiles
    trust_remote_code: bool
    dtype: str

    def load(self, architecture: str | None, device: str) -> tuple[Any, Any]:
        """The model, spread over all GPUs or on the CPU, and its tokenizer."""
        place = "auto" if device == "cuda" else None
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
            if not self.files.is_local:  # The processor's files are copied from a folder.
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


def check_room(model: Any, bits: int, folder: Path) -> None:
    """No weight takes fewer `bits`."""
    needed, free = model.num_parameters() * bits / 8, shutil.disk_usage(folder).free
    if free < needed:
        raise OSError(f"it needs over {needed / 2**20:,.1f} MiB, and {free / 2**20:,.1f} are free")


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """The libraries each have their own exception for a full disk or a model that they lack."""
    try:
        yield
    except Exception as error:
        raise AccelError(f"{what}: {' '.join(explain(error).split())}") from None
