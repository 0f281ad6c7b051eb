"""The kernels that the tuner is offered for packed weights."""

import itertools

import pytest
import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.kernels.wna16.hopper import Hopper
from sglang_accel_plugins.ops.wna16_candidates import candidates
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.layers.select import new_linear


def weight_of(scheme, outputs, inputs):
    layer = LinearLayer("", inputs, (outputs,), torch.bfloat16, torch.device("meta"))
    return new_linear(layer, SCHEMES[scheme]).weight


@pytest.mark.parametrize("on_hopper", [False, True])
@pytest.mark.parametrize("shape", [(1, 32), (21, 150), (200_000, 16384)], ids=str)
def test_every_shape_has_kernels_that_its_gpu_can_run(shape, on_hopper):
    offered = candidates(weight_of("fp8wo", *shape), on_hopper)
    assert all(offered.values())
    names = {kernel.name for kernels in offered.values() for kernel in kernels}
    assert ("hopper" in names) == on_hopper


def test_no_offered_tile_reads_past_the_last_row():
    """That is slow in 16 bits, and in FP8 there are no scales for such rows."""
    offered = candidates(weight_of("int4wo-64", 6144, 4096), on_hopper=True)
    for below, most in itertools.pairwise(rows for rows in offered if rows >= 8):
        for kernel in offered[most]:
            assert not isinstance(kernel, Hopper) or max(kernel.boxes) <= below + 1, (kernel, most)
    boxes = {kernel.block_m: kernel.boxes for kernel in offered[320] if isinstance(kernel, Hopper)}
    assert (boxes[128], boxes[160], boxes[320]) == ((64, 0), (128, 32), (256, 64))
