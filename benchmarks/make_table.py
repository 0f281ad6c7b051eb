"""Tune common shapes on this GPU, for products/tables/: python benchmarks/make_table.py FILE"""

import sys
from pathlib import Path

import torch
from tqdm import tqdm
from weights import LLAMA_3_8B, LLAMA_3_70B, QWEN_2_5_7B, layer_shapes, random_linear

from sglang_accel_plugins.files import write_json
from sglang_accel_plugins.products.packed_warm_up import new_bench
from sglang_accel_plugins.products.plans import write_plan
from sglang_accel_plugins.tuning_cache import FORMAT
from sglang_accel_plugins.versions import installed_versions

MODELS = {  # to their tensor-parallel sizes
    LLAMA_3_8B: (1, 2),  # also Mistral-7B
    LLAMA_3_70B: (1, 2, 4, 8),
    QWEN_2_5_7B: (1,),
    (4096, 12288, 32, 8): (1,),  # Qwen3-8B
    (5120, 25600, 64, 8): (1, 2),  # Qwen3-32B
}
SMOLLM2_135M = [(960, 576), (576, 576), (3072, 576), (576, 1536)]


def variants(scheme, shapes):
    """Gate and up serve with their activation, and without it."""
    layers = [(*shape, False) for shape in shapes] + [(*shapes[2], True)]
    return [(scheme, *layer, fp8_prefill) for layer in layers for fp8_prefill in (False, True)]


def main(file: str) -> None:
    ranks = [layer_shapes(*model, n) for model, sizes in MODELS.items() for n in sizes]
    work = [item for shapes in [*ranks, SMOLLM2_135M] for item in variants("gemlite-4-64", shapes)]
    work += variants("gemlite-8-4-64", layer_shapes(*LLAMA_3_8B))
    plans = {}
    for item in tqdm(dict.fromkeys(work)):
        bench = new_bench(random_linear(*item).weight)
        plans[bench.name] = write_plan(bench.tune())
    table = {
        "format": FORMAT,
        "gpu": torch.cuda.get_device_name(),
        "libraries": installed_versions("torch", "triton"),
        "plans": plans,
    }
    write_json(Path(file), table)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
