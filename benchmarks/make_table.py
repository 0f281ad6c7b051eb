"""Tune common shapes on this GPU, for gemlite/tables/: python benchmarks/make_table.py FILE"""

import sys
from pathlib import Path

import torch
from tqdm import tqdm
from weights import LLAMA_3_8B, layer_shapes, random_weight

from sglang_accel_plugins.files import write_json
from sglang_accel_plugins.gemlite.plans import CHOICES
from sglang_accel_plugins.products.packed_bench import PackedBench
from sglang_accel_plugins.products.plans import write_plan
from sglang_accel_plugins.tuning_cache import FORMAT
from sglang_accel_plugins.versions import installed_versions

MODELS = {  # hidden size, MLP size, heads, key-value heads: tensor-parallel sizes
    LLAMA_3_8B: (1, 2),  # also Mistral-7B
    (8192, 28672, 64, 8): (1, 2, 4, 8),  # Llama-3-70B
    (3584, 18944, 28, 4): (1,),  # Qwen2.5-7B
    (4096, 12288, 32, 8): (1,),  # Qwen3-8B
    (5120, 25600, 64, 8): (1, 2),  # Qwen3-32B
}
SMOLLM2_135M = [(960, 576), (576, 576), (3072, 576), (576, 1536)]


def main(file: str) -> None:
    shapes = [s for model, sizes in MODELS.items() for n in sizes for s in layer_shapes(*model, n)]
    work = [("gemlite-32-4-64", *shape) for shape in dict.fromkeys(shapes + SMOLLM2_135M)]
    work += [("gemlite-8-4-64", *shape) for shape in layer_shapes(*LLAMA_3_8B)]
    plans = {}
    for item in tqdm(work):
        bench = PackedBench(random_weight(*item), CHOICES)
        plans[bench.name] = write_plan(bench.tune())
    table = {
        "format": FORMAT,
        "gpu": torch.cuda.get_device_name(),
        "libraries": installed_versions("torch", "triton", "gemlite"),
        "plans": plans,
    }
    write_json(Path(file), table)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
