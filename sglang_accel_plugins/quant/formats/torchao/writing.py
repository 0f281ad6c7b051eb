"""Write a 4-bit checkpoint in torchao's plain format, as transformers would."""

import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import Int4Tensor, Int4WeightOnlyConfig
from transformers.core_model_loading import revert_weight_conversion

from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.utils.files import write_json


def pack(matrix: QuantizedMatrix, dtype: torch.dtype) -> Any:
    """From codes of -8 to 7, for one matrix or a stack. torchao's own quantizer would need mslk."""
    assert matrix.offsets is not None
    pairs = matrix.codes[..., 0::2] & 15 | matrix.codes[..., 1::2] << 4
    scale, zero = (
        part.mT.to("cpu", dtype).contiguous() for part in (matrix.scales, matrix.offsets)
    )
    block = [*[1] * (pairs.dim() - 1), matrix.group]
    return Int4Tensor(pairs.cpu(), scale, zero, block, matrix.codes.shape)


def write(model: Any, state: dict[str, Any], group: int, folder: Path) -> None:
    left = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and type(state[f"{name}.weight"]) is not Int4Tensor
    ]
    scheme = Int4WeightOnlyConfig(group, set_inductor_config=False)
    model.config.quantization_config = transformers.TorchAoConfig(scheme, left)
    model.config.save_pretrained(folder)
    if model.can_generate():
        # Its own method refuses settings that published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
    for file in Path(model.config.name_or_path).glob("*process*.json"):
        shutil.copyfile(file, folder / file.name)

    state = {name: each for name, each in state.items() if name not in model.all_tied_weights_keys}
    tensors, metadata = flatten_tensor_state_dict(_as_saved(model, state))
    split = split_torch_state_dict_into_shards(tensors)
    for file_name, names in split.filename_to_tensors.items():
        shard = {name: tensors[name].contiguous() for name in names}
        safetensors.torch.save_file(shard, folder / file_name, metadata | {"format": "pt"})
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    write_json(folder / "model.safetensors.index.json", index)


def _as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Under the names that the model's checkpoints have.

    A quantized stack of experts stays whole, as transformers leaves it, so only its layer's name
    is converted.
    """
    stacks = {
        name: each for name, each in state.items() if type(each) is Int4Tensor and each.dim() == 3
    }
    saved: dict[str, Any] = revert_weight_conversion(
        model, {name: each for name, each in state.items() if name not in stacks}
    )
    for name, stack in stacks.items():
        layer, _, own = name.rpartition(".")
        [probe] = revert_weight_conversion(model, {f"{layer}._probe": torch.empty(0)})
        saved[probe.replace("_probe", own)] = stack
    return saved
