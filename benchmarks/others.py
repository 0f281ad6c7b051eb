"""Other libraries' GEMMs. Each function returns a callable for each of `count` weight copies."""

import ast
import functools
import json
import math

import torch
from torch.nn import functional
from torchao import quantization as ao

GROUP = 64


def cublas(weight, count):
    return [functools.partial(functional.linear, weight=weight.clone()) for _ in range(count)]


def torchao(weight, count, config):
    place = {"dtype": weight.dtype, "device": weight.device}
    linears = [torch.nn.Linear(*weight.shape[::-1], bias=False, **place) for _ in range(count)]
    ao.quantize_(torch.nn.ModuleList(linears), config)
    return linears


def tinygemm(weight, count, group=GROUP):
    config = ao.Int4WeightOnlyConfig(group, int4_packing_format="tile_packed_to_4d")
    return torchao(weight, count, config)


def humming(weight, count):
    """With the launch settings that it picks itself. Only those that are used are compiled."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layout = {"dtype": "uint4", "group_size": GROUP}
    layout |= {"has_zero_point": True, "is_fp_zero_point": True}
    with weight.device:
        layers = [
            HummingLayer(*weight.shape, layout, torch_dtype=weight.dtype) for _ in range(count)
        ]
    for layer in layers:
        layer.load_from_unquantized(weight)
        layer.transform()

    @functools.cache
    def settings(m):
        return json.dumps(get_heuristics_config(layer.humming_config, m))

    return [lambda x, f=layer: f(x, tuning_config=settings(len(x))) for layer in layers]


def gemlite(weight, count):
    """In fp16, with the settings that it ships for this GPU, or else for the nearest size."""
    from gemlite import core

    n, k = weight.shape
    for table in core.GEMLITE_TRITON_CONFIG_CACHE.values():
        _borrow_settings(table, n, k)
    layers = [core.GemLiteLinear(4, GROUP, k, n) for _ in range(count)]
    codes = torch.randint_like(weight, 16, dtype=torch.uint8)
    scales = weight.new_full((weight.numel() // GROUP, 1), 0.005)
    for layer in layers:
        layer.pack(codes, scales, torch.full_like(scales, 7.5))
    return layers


def _borrow_settings(table, n, k):
    """Reuse the nearest shape's settings, since gemlite tunes a new one for 10 to 20 seconds."""
    from gemlite.triton_kernels.utils import get_closest_m

    form = (GROUP, 8, 104)  # Eight values in an int32, and gemlite's type id of W4A16.
    known = {key[:3]: table[text] for text in table if (key := ast.literal_eval(text))[3:] == form}
    for m in {get_closest_m(m) for m in range(1, 8193)} if known else ():
        size = (m, n, k)
        distances = {
            other: sum(
                abs(math.log(a / b)) * w for a, b, w in zip(size, other, (9, 1, 1), strict=True)
            )
            for other in known
        }
        table.setdefault(str(size + form), known[min(known, key=distances.get)])
