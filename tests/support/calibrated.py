"""The model that an engine should equal, given the statistics that it has cached.

The fit is our own, which tests/unit/test_fit.py checks. tests/engine/test_calibration.py checks
the statistics. The last bit of one can tip a group to another grid, so they cannot be made again.
"""

import json
import math

import safetensors
import safetensors.torch
import torch

from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.quant.algorithms import on_load
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from tests.support import experts, reference

_FUSED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(
    ("gate_proj", "up_proj"), "gate_up_proj"
)


def files(cache):
    return sorted(cache.glob("calibration/*.safetensors"), key=lambda file: file.stat().st_mtime_ns)


def statistics(cache, oldest=None):
    """The newest of each rank, or the newest among so many of the oldest files."""
    by_rank = {}
    for file in files(cache)[:oldest]:
        with safetensors.safe_open(file, "pt") as opened:
            rank, _ = json.loads(opened.metadata()["key"])["rank"]
        by_rank[rank] = safetensors.torch.load(file.read_bytes())
    return [by_rank[rank] for rank in sorted(by_rank)]


def in_engine(name):
    parent, _, own = name.rpartition(".")
    return f"{parent}.{_FUSED.get(own, own)}"


def fitted(weight, statistics, scheme):
    scheme, k = SCHEMES.get(scheme) or parse(scheme), weight.shape[1]
    slabs = on_load.quantize_in_slabs(weight, scheme, k, math.gcd(scheme.group or k, k), statistics)
    return torch.cat([slab.dequantize() for slab in slabs])


def load(folder, by_rank, scheme="gemlite-4-64", by_expert=False, **place):
    model = reference.load(folder, **place)
    for name, module in model.named_modules():
        if name.endswith("_proj") and ".experts." not in name:
            parts = module.weight.chunk(len(by_rank), int(name.endswith(("o_proj", "down_proj"))))
            for part, own in zip(parts, by_rank, strict=True):
                part.copy_(fitted(part, own[in_engine(name)], scheme))
    hidden = model.config.hidden_size
    for name, rank, expert, projection, part in experts.parts(model, len(by_rank), by_expert):
        own = by_rank[rank].get(name, by_rank[rank].get(name.replace("mlp", "block_sparse_moe")))
        inputs = slice(hidden, None) if projection == "down" else slice(hidden)
        part.copy_(fitted(part, own[expert, :, inputs], scheme))
    return model
