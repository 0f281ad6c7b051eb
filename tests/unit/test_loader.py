"""Weights on their way from a model's loader to a plugin. tests/engine has the host's loaders."""

import pytest
import torch

from sglang_accel_plugins import AccelError, LinearLayer
from sglang_accel_plugins.host.loading.encoded import carry
from sglang_accel_plugins.host.loading.loader import WeightLoader
from sglang_accel_plugins.host.loading.origins import follow, mark
from sglang_accel_plugins.quant.formats import modelopt
from sglang_accel_plugins.quant.layers.checkpoint import CheckpointLinear
from tests.support import fp8
from tests.support.fp8_layers import checkpoint
from tests.support.scaler import Scaled

CPU = torch.device("cpu")
WEIGHT = torch.arange(48.0).view(6, 8)


def empty_weight(host_loader):
    weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    weight.weight_loader = host_loader
    return weight


@pytest.fixture
def on_load():
    def write_rows(parameter, rows, start):
        parameter.data[start : start + len(rows)] = rows

    layer, weight = LinearLayer("layer", 8, (4, 2), torch.float16, CPU), empty_weight(write_rows)
    plugin, done = Scaled(layer, 1), []
    loader = WeightLoader(weight, layer, plugin, {}, lambda: done.append(1))
    yield loader, plugin, done, lambda *arguments: weight.weight_loader(weight, *arguments)
    assert weight.numel() == 0


@pytest.mark.parametrize("pieces", [[(0, 6)], [(4, 6), (0, 4)], [(3, 6), (0, 1), (1, 3)]])
def test_pieces_in_any_order(on_load, pieces):
    loader, plugin, done, load = on_load
    for start, stop in pieces:
        with pytest.raises(AccelError, match="no complete weight for layer"):
            loader.check_loaded()
        load(WEIGHT[start:stop], start)
    loader.check_loaded()
    assert torch.equal(plugin.weight, WEIGHT.half())
    assert done == [1]


def test_shards_that_a_checkpoint_may_leave_out(on_load):
    loader, plugin, _, load = on_load
    loader.use_only(4)
    load(WEIGHT[:4], 0)
    loader.check_loaded()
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
def test_unusable_weights(on_load, tensor, message):
    with pytest.raises(AccelError, match=message):
        on_load[-1](tensor, 0)


CODES = torch.arange(32.0).view(4, 8).to(fp8.FP8)
WHOLE = {
    (shard, name): value
    for shard in (0, 1)
    for name, value in {
        "weight": CODES,
        "weight_scale": torch.tensor(shard + 1.0),
        "input_scale": torch.tensor([0.5]),
    }.items()
}
BY_ROW = WHOLE | {(shard, "weight_scale"): torch.arange(1.0, 5) + 10 * shard for shard in (0, 1)}


class SecondRank:
    """Its half of a gate and an up in FP8."""

    def __init__(self, tensors, algorithm=fp8.STATIC, **how):
        def write_half(parameter, loaded, shard):
            parameter.data[2 * shard : 2 * shard + 2] = loaded[2:]

        layer = LinearLayer("mlp.gate_up_proj", 8, (2, 2), torch.float32, CPU)
        self.algorithm, self.weight, self.unquantized = algorithm, empty_weight(write_half), {}
        self.linear = CheckpointLinear(layer, lambda _: modelopt.scheme_of(checkpoint(algorithm)))
        self.allocated = dict(self.linear.parts)
        self.loader = WeightLoader(self.weight, layer, self.linear, self.unquantized)
        self.load(tensors, **how)
        self.loader.is_serving = True
        [self.part] = self.linear.parts.values()

    def load(self, tensors, trial=False, rearrange=lambda tensor: tensor):
        named = [
            (f"mlp.{('gate', 'up')[shard]}_proj.{own}", tensor.clone())
            for (shard, own), tensor in tensors.items()
            if tensor is not None
        ]
        weights = modelopt.read(checkpoint(self.algorithm), (), named)
        with self.loader.loading(trial):
            for name, tensor in carry(weights, torch.float32, set()):
                if name.endswith(".weight"):
                    mark(name, tensor)
                    self.weight.weight_loader(self.weight, rearrange(tensor), int("up" in name))
            self.loader.check_loaded()

    def scales(self):
        return self.part.weight.scales.flatten().tolist()


@pytest.mark.parametrize("order", [list, reversed])
def test_codes_are_kept_and_each_shard_has_its_scale(order):
    rank = SecondRank(dict(order(WHOLE.items())))
    assert torch.equal(rank.part.weight.codes.float(), CODES[2:].float().repeat(2, 1))
    assert (rank.scales(), rank.linear.note) == ([1, 2], None)
    assert rank.allocated == {0: rank.part}, "a loader's thread must not have to allocate"


def picking(axis, order):
    def rearrange(tensor):
        operator, args = torch.ops.aten.index_select.default, (tensor, axis, torch.tensor(order))
        follow(operator, args, {}, result := operator(*args))
        return result

    return rearrange


def test_a_rank_gets_the_scales_of_its_own_rows_wherever_a_loader_puts_them():
    assert SecondRank(BY_ROW, fp8.PER_TOKEN).scales() == [3, 4, 13, 14]
    rank = SecondRank(BY_ROW, fp8.PER_TOKEN, rearrange=picking(0, [1, 2, 3, 0]))
    assert rank.scales() == [4, 1, 14, 11]
    assert torch.equal(rank.part.weight.codes.float(), CODES.float()[[3, 0, 3, 0]])
    with pytest.raises(AccelError, match="than reorder its rows"):
        SecondRank(BY_ROW, fp8.PER_TOKEN, rearrange=picking(1, [*range(7, -1, -1)]))


def test_unequal_input_scales_are_reported():
    rank = SecondRank(WHOLE | {(0, "input_scale"): torch.tensor(3.0)})
    assert float(rank.part.input_scale) == 3
    assert rank.linear.note == "the largest of its shards' input scales"


@pytest.mark.parametrize("name", ["weight_scale", "input_scale"])
@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
def test_bad_scale(name, value):
    with pytest.raises(AccelError, match=rf"mlp\.up_proj\.{name} holds {value}"):
        SecondRank(WHOLE | {(1, name): torch.tensor(value)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({(0, "weight_scale"): None}, "has no mlp.gate_proj.weight_scale"),
        ({(1, "weight"): None}, r"no complete weight for mlp.gate_up_proj \(outputs 2 to 3\)"),
        ({(1, "weight_scale"): torch.ones(4)}, r"up_proj.weight_scale has the shape \(4,\)"),
        ({(1, "weight"): CODES.view(torch.uint8)}, "mlp.up_proj.weight as torch.uint8"),
        ({(1, "weight"): (CODES.float() * torch.nan).to(fp8.FP8)}, "mlp.up_proj.weight holds NaN"),
    ],
)
def test_broken_checkpoint(change, message):
    with pytest.raises(AccelError, match=message):
        SecondRank(WHOLE | change)


def test_an_update_cannot_change_which_shards_are_fp8():
    mixed = WHOLE | {(0, "weight"): CODES.half(), (0, "weight_scale"): None}
    rank = SecondRank(mixed)
    assert (list(rank.linear.parts), list(rank.unquantized)) == ([2], [0])
    assert rank.linear.stored_bytes == rank.part.stored_bytes
    for served, update in ((rank, WHOLE), (SecondRank(WHOLE), mixed)):
        with pytest.raises(AccelError, match="cannot change which layers are in FP8"):
            served.load(update, trial=True)


@pytest.mark.parametrize("name", ["weight_scale", "input_scale"])
def test_a_refused_scale_does_not_stop_the_next_update(name):
    rank = SecondRank(WHOLE)
    bad = WHOLE | {(0, name): torch.tensor(9.0), (1, name): torch.tensor(torch.nan)}
    with pytest.raises(AccelError, match=f"{name} holds nan"):
        rank.load(bad, trial=True)
    assert (rank.scales(), float(rank.part.input_scale)) == ([1, 2], 0.5)

    rank.load({key: 3 * value if key[1] != "weight" else value for key, value in WHOLE.items()})
    assert (rank.scales(), float(rank.part.input_scale)) == ([3, 6], 1.5)
