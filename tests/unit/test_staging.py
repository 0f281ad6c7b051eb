"""Weights on their way from a loader to a plugin. tests/engine covers the host's own loaders."""

import pytest
import torch

from sglang_accel_plugins import AccelError, LinearLayer
from sglang_accel_plugins.host.loading.staging import Staging
from tests.support.scaler import Scaled

LAYER = LinearLayer("layer", 8, (4, 2), torch.float16, torch.device("cpu"))
WEIGHT = torch.arange(48.0).view(6, 8)


@pytest.fixture
def staged():
    def write_rows(parameter, rows, start):
        parameter.data[start : start + len(rows)] = rows

    parameter = torch.nn.Parameter(torch.empty(0, dtype=LAYER.dtype), requires_grad=False)
    parameter.weight_loader = write_rows
    plugin, done = Scaled(LAYER, 1), []
    staging = Staging("layer", parameter, LAYER, plugin, lambda: done.append(1))
    yield staging, plugin, done, lambda *arguments: parameter.weight_loader(parameter, *arguments)
    assert parameter.numel() == 0


@pytest.mark.parametrize("pieces", [[(0, 6)], [(4, 6), (0, 4)], [(3, 6), (0, 1), (1, 3)]])
def test_pieces_in_any_order(staged, pieces):
    staging, plugin, done, load = staged
    for start, stop in pieces:
        with pytest.raises(AccelError, match="no complete weight for layer"):
            staging.check_loaded()
        load(WEIGHT[start:stop], start)
    staging.check_loaded()
    assert torch.equal(plugin.weight, WEIGHT.half())
    assert done == [1]


def test_shards_that_a_checkpoint_may_leave_out(staged):
    staging, plugin, _, load = staged
    staging.fill_with_zeros(4)
    load(WEIGHT[:4], 0)
    staging.check_loaded()
    assert torch.equal(plugin.weight, torch.cat([WEIGHT[:4], torch.zeros(2, 8)]).half())


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (WEIGHT * 1e4, "layer holds NaN or infinite values as torch.float16"),
        (torch.full((6, 8), torch.nan), "NaN or infinite"),
        (WEIGHT.to(torch.float8_e4m3fn), "already quantized"),
        (WEIGHT.to(torch.int32), "already quantized"),
    ],
)
def test_unusable_weights(staged, tensor, message):
    with pytest.raises(AccelError, match=message):
        staged[-1](tensor, 0)
