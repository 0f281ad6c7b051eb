"""Quantized weights and scales on their way to the plugin. tests/engine has the host's loaders."""

import pytest
import torch

from sglang_accel_plugins import AccelError, LinearLayer
from sglang_accel_plugins.host.loading.fp8_intake import Fp8Intake
from sglang_accel_plugins.host.loading.origins import follow, mark
from tests.support import fp8
from tests.support.fp8_layers import new_linear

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


def module_with(loader):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    module.weight.weight_loader = loader
    return module


def second_rank(parameter, loaded, shard):
    parameter.data[2 * shard : 2 * shard + 2] = loaded[2:]


def feed(intake, tensors, rearrange=lambda tensor: tensor):
    scales, weight = {}, intake.module.weight
    for (shard, own), tensor in tensors.items():
        name = f"mlp.{('gate', 'up')[shard]}_proj.{own}"
        if tensor is not None and own == "weight":
            mark(name, tensor := tensor.clone())
            weight.weight_loader(weight, rearrange(tensor), shard)
        elif tensor is not None:
            scales[name] = tensor
    intake.check_loaded()
    intake.take_scales(scales, whole=True)


def load(tensors, algorithm=fp8.STATIC, **how):
    module, linear = module_with(second_rank), new_linear(algorithm, 8, (2, 2))
    layer = LinearLayer("mlp.gate_up_proj", 8, (2, 2), torch.float32, torch.device("cpu"))
    intake = Fp8Intake(module, layer, linear, {})
    feed(intake, tensors, **how)
    return linear, intake, module


@pytest.mark.parametrize("order", [list, reversed])
def test_values_are_kept_and_each_shard_has_its_scale(order):
    linear, *_ = load(dict(order(WHOLE.items())))
    assert torch.equal(linear.weight.codes.float(), CODES[2:].float().repeat(2, 1))
    assert (linear.weight.scales.flatten().tolist(), linear.note) == ([1, 2], None)


def test_a_rank_gets_the_scales_of_its_own_rows():
    scales = {(shard, "weight_scale"): torch.arange(1.0, 5) + 10 * shard for shard in (0, 1)}
    linear, *_ = load(WHOLE | scales, fp8.PER_TOKEN)
    assert linear.weight.scales.flatten().tolist() == [3, 4, 13, 14]


def picking(axis, order):
    def rearrange(tensor):
        operator, args = torch.ops.aten.index_select.default, (tensor, axis, torch.tensor(order))
        follow(operator, args, {}, result := operator(*args))
        return result

    return rearrange


def test_scales_follow_rows_that_a_loader_reorders():
    scales = {(shard, "weight_scale"): torch.arange(1.0, 5) + 10 * shard for shard in (0, 1)}
    linear, *_ = load(WHOLE | scales, fp8.PER_TOKEN, rearrange=picking(0, [1, 2, 3, 0]))
    assert linear.weight.scales.flatten().tolist() == [4, 1, 14, 11]
    with pytest.raises(AccelError, match="than reorder its rows"):
        load(WHOLE | scales, fp8.PER_TOKEN, rearrange=picking(1, [*range(7, -1, -1)]))


def test_unequal_input_scales_are_reported():
    linear, *_ = load(WHOLE | {(0, "input_scale"): torch.tensor(3.0)})
    assert (float(linear.input_scale), linear.note) == (
        3,
        "the largest of its shards' input scales",
    )


@pytest.mark.parametrize("name", ["weight_scale", "input_scale"])
@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
def test_bad_scale(name, value):
    with pytest.raises(AccelError, match=rf"mlp\.up_proj\.{name} holds {value}"):
        load(WHOLE | {(1, name): torch.tensor(value)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({(0, "weight_scale"): None}, "has no mlp.gate_proj.weight_scale"),
        ({(1, "input_scale"): None}, "has no mlp.up_proj.input_scale"),
        ({(1, "weight"): None}, r"no complete weight for mlp.gate_up_proj \(outputs 2 to 3\)"),
        ({(1, "weight_scale"): torch.ones(4)}, r"up_proj.weight_scale has the shape \(4,\)"),
        ({(1, "weight"): CODES.half()}, "has mlp.up_proj.weight_scale, but that weight is"),
        ({(1, "weight"): CODES.view(torch.uint8)}, "mlp.up_proj.weight as torch.uint8"),
    ],
)
def test_broken_checkpoint(change, message):
    with pytest.raises(AccelError, match=message):
        load(WHOLE | change)


def test_an_update_cannot_bring_16_bit_weights():
    _, intake, module = load(WHOLE)
    intake.serving = True
    with pytest.raises(
        AccelError, match=r"gate_proj\.weight cannot be updated from torch\.float16"
    ):
        module.weight.weight_loader(module.weight, CODES.half(), 0)


@pytest.mark.parametrize("name", ["weight_scale", "input_scale"])
def test_a_refused_scale_does_not_stop_the_next_update(name):
    linear, intake, _ = load(WHOLE)
    intake.serving = True
    with pytest.raises(AccelError, match=f"{name} holds nan"), intake.trial():
        feed(intake, WHOLE | {(0, name): torch.tensor(9.0), (1, name): torch.tensor(torch.nan)})
    assert (linear.weight.scales.flatten().tolist(), float(linear.input_scale)) == ([1, 2], 0.5)

    feed(intake, {key: 3 * value if key[1] != "weight" else value for key, value in WHOLE.items()})
    assert (linear.weight.scales.flatten().tolist(), float(linear.input_scale)) == ([3, 6], 1.5)
