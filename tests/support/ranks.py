"""Run a function on several ranks, with small tensor-parallel layers and no engine."""

import datetime
import functools
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist
from torch.nn import functional

from sglang_accel_plugins import Checkpoint, LinearLayer, ParallelLinear, ParallelModel
from sglang_accel_plugins.quant.formats.modelopt import scheme_of
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from tests.support import one_gpu

HIDDEN, INNER = 256, 128
KINDS = ("plain", "biased", "fp8")


def run(work, ranks, *arguments, device="cpu", backend="gloo"):
    """Each rank's result of `work(device, *arguments)`. With too few GPUs, they share the first."""
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload(["pytest", __name__])
    with tempfile.TemporaryDirectory() as folder, context.Pool(ranks) as pool:
        one = functools.partial(_rank, work, arguments, ranks, device, backend, folder)
        return pool.map_async(one, range(ranks), chunksize=1).get(300)


def _rank(work, arguments, ranks, device, backend, folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if device == "cuda" and torch.cuda.device_count() < ranks:
        os.environ.update(one_gpu.VARIABLES, NCCL_HOSTID=str(rank))
    elif device == "cuda":
        torch.cuda.set_device(rank)
    place = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": ranks}
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60), **place)
    try:
        with torch.no_grad():
            return work(torch.device(device), *arguments)
    except BaseException:
        traceback.print_exc()  # The pool shows only the first rank's.
        raise


def small_model(device, dtype, kind="plain", group=None, most_tokens=4096):
    """One decoder layer's four GEMMs. Each rank has other weights."""
    torch.manual_seed(dist.get_rank())
    cpu_group = group or dist.new_group(backend="gloo")
    group = group or dist.group.WORLD
    shapes = [(HIDDEN, (INNER, 64, 64)), (INNER, (HIDDEN,)), (HIDDEN, (INNER, INNER))]
    described = [
        LinearLayer(name, *shape, dtype, device)
        for name, shape in zip(("qkv", "o", "gate_up", "down"), [*shapes, shapes[1]], strict=True)
    ]
    block = _fp8_block(described) if kind == "fp8" else _block(described, kind, group.rank())

    def all_reduce(x):
        dist.all_reduce(x, group=group)
        return x

    return ParallelModel("small", [block], dtype, device, most_tokens, group, cpu_group, all_reduce)


def _block(described, kind, rank):
    block = []
    for index, layer in enumerate(described):
        new = functools.partial(torch.randn, dtype=layer.dtype, device=layer.device)
        gathers, biased = index % 2 == 0, kind == "biased"
        weight = new(layer.outputs, layer.inputs) / 16
        bias = new(layer.outputs) if biased and (gathers or rank == 0) else None
        gemm = functools.partial(functional.linear, weight=weight, bias=bias)
        block.append(ParallelLinear(layer.name, gathers, layer.inputs, gemm, biased, bias, weight))
    return block


def _fp8_block(described):
    linears = [W8a8Linear(layer, scheme_of(Checkpoint("modelopt", "FP8"))) for layer in described]
    for layer, linear in zip(described, linears, strict=True):
        linear.weight.codes.copy_((64 * torch.randn(linear.weight.codes.shape)).clamp(-448, 448))
        for scales in linear.weight.scales.split(
            [n // linear.weight.row_group for n in layer.shards]
        ):
            scales.fill_(2 ** -(9 + 2 * float(torch.rand(()))))
        linear.input_scale.fill_(0.02)
    assert linears[2].fuse_gate(linears[3])
    if described[0].device.type == "cuda":
        from tests.support.layers import warm_up

        warm_up(linears)
    return [
        ParallelLinear(
            layer.name,
            index % 2 == 0,
            layer.inputs,
            functools.partial(linear.apply, bias=None),
            fp8=linear.static_fp8(),
        )
        for index, (layer, linear) in enumerate(zip(described, linears, strict=True))
    ]


def through_block(model, overlap, x):
    """Run the four GEMMs in sequence, on all tokens. `overlap=None` is SGLang's own path."""
    ranks, tokens = model.group.size(), len(x)
    if overlap:
        padding = (0, 0, 0, overlap.padded(tokens) - tokens)
        x = functional.pad(x, padding).chunk(ranks)[model.group.rank()]
    for layer in model.blocks[0]:
        if layer.gathers:
            x = overlap.gather_and_multiply(layer, x)[:tokens] if overlap else layer.multiply(x)
            x = x[:, :INNER]
        elif overlap:
            x = overlap.multiply_and_scatter(layer, x)
        else:
            x = model.all_reduce(layer.multiply(x))
    if not overlap:
        return x
    whole = x.new_empty((ranks * len(x), HIDDEN))
    dist.all_gather_into_tensor(whole, x, model.group)
    return whole[:tokens]


def same_input(model, tokens, seed=0):
    values = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(seed))
    return values.to(model.device, model.dtype)


def worst_row(result, expected):
    """The largest relative error of a row. NaN fails every comparison."""
    assert result.shape == expected.shape
    return float(((result - expected).float().norm(dim=1) / expected.float().norm(dim=1)).max())
