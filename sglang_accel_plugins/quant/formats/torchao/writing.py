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
    """From codes of -8 to 7. torchao's own quantizer for this format would need mslk."""
    assert matrix.offsets is not None
    pairs = matrix.codes[:, 0::2] & 15 | matrix.codes[:, 1::2] << 4
    scale, zero = (part.T.to("cpu", dtype).contiguous() for part in (matrix.scales, matrix.offsets))
    return Int4Tensor(pairs.cpu(), scale, zero, [1, matrix.group], matrix.codes.shape)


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
    experts = {name: state.pop(name) for name in list(state) if isinstance(state[name], dict)}
    saved = revert_weight_conversion(model, state)
    for name, matrices in experts.items():
        saved |= _by_saved_name(model, name, matrices)
    tensors, metadata = flatten_tensor_state_dict(saved)
    split = split_torch_state_dict_into_shards(tensors)
    for file_name, names in split.filename_to_tensors.items():
        shard = {name: tensors[name].contiguous() for name in names}
        safetensors.torch.save_file(shard, folder / file_name, metadata | {"format": "pt"})
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    write_json(folder / "model.safetensors.index.json", index)


def _by_saved_name(model: Any, layer: str, matrices: dict[tuple[int, str], Any]) -> dict[str, Any]:
    """Each expert's matrices under the names that the model's checkpoints have for them.

    To learn those, transformers converts a number in place of each. Where it would save all experts
    in one tensor they get the usual names, which SGLang reads too.
    """
    weights = list(matrices.values())
    usual = [f"{layer}.{expert}.{projection}_proj.weight" for expert, projection in matrices]
    numbers = torch.arange(len(weights)).view(max(matrices)[0] + 1, -1, 1)
    first = "gate_up_proj" if (0, "gate") in matrices else "up_proj"
    fused = {f"{layer}.{first}": numbers[:, :-1], f"{layer}.down_proj": numbers[:, -1:]}
    converted = revert_weight_conversion(model, fused)
    if len(converted) != len(weights):
        by_name = dict(zip(usual, numbers.view(-1, 1, 1), strict=True))
        converted = revert_weight_conversion(model, by_name)
    return {name: weights[int(number)] for name, number in converted.items()}
