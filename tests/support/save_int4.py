"""Write a checkpoint of tests/int4-checkpoints: python -m tests.support.save_int4 FORMAT FOLDER

torchao makes int4 only with a GPU (tile_packed_to_4d) or with the mslk package (plain), so CI
reads these. `down_proj.known` holds one weight as it went in, and for the first format also what
torchao's own kernel makes of it.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torchao.quantization import Int4WeightOnlyConfig

from tests.support import models


def main(packing, folder):
    tiles = packing == "tile_packed_to_4d"
    config = Int4WeightOnlyConfig(32, False, packing, "hqq" if tiles else "tinygemm")
    model = models.llama(hidden_size=64, intermediate_size=128, num_hidden_layers=1).bfloat16()
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        quantized = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            quantization_config=transformers.TorchAoConfig(config),
            device_map="cuda" if tiles else "cpu",
        )
    quantized.save_pretrained(folder)
    name = "model.layers.0.mlp.down_proj"
    known = {"weight": model.get_submodule(name).weight.data}
    if tiles:
        identity = torch.eye(128, dtype=torch.bfloat16, device="cuda")
        known["product"] = quantized.get_submodule(name)(identity).T.contiguous().cpu()
    save_file(known, Path(folder, "down_proj.known"))


if __name__ == "__main__":
    main(*sys.argv[1:])
