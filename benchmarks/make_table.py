"""Tune common shapes on this GPU, for tuning/tables/: python benchmarks/make_table.py FILE

FILE is written after each plan, and the plans that it has already stay. To start anew, delete it.
"""

import json
import sys
from pathlib import Path

import torch
from tqdm import tqdm
from weights import LLAMA_3_8B, LLAMA_3_70B, QWEN_2_5_7B, layer_shapes, random_linear

from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.ops.wna16_tuner import Wna16Tuner
from sglang_accel_plugins.tuning.cache import FORMAT
from sglang_accel_plugins.tuning.plans import write_plan
from sglang_accel_plugins.utils.files import write_json
from sglang_accel_plugins.utils.versions import installed_versions

MODELS = [  # The first is also Mistral-7B's.
    layer_shapes(*LLAMA_3_8B),
    layer_shapes(*QWEN_2_5_7B),
    layer_shapes(*LLAMA_3_70B, ranks=4),
]


def variants(shapes):
    """Gate and up serve with their activation, and without it."""
    layers = [(*shape, False) for shape in shapes] + [(*shapes[2], True)]
    return [(*layer, fp8_prefill) for layer in layers for fp8_prefill in (False, True)]


def main(file: Path) -> None:
    plans = json.loads(file.read_text())["plans"] if file.exists() else {}
    table = {
        "format": FORMAT,
        "gpu": torch.cuda.get_device_name(),
        "libraries": installed_versions("torch", "triton"),
        "plans": plans,
    }
    for layer in tqdm([layer for shapes in MODELS for layer in variants(shapes)]):
        weight = random_linear("gemlite-4-64", *layer, torch.float16).weight
        tuner = Wna16Tuner(weight, on_hopper=gpu.is_hopper())
        if tuner.name not in plans:
            plans[tuner.name] = write_plan(tuner.tune())
            write_json(file, table)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
