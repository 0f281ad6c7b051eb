"""The tensors of a torchao checkpoint, on their way into a layer."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization.quantize_.workflows import (
    QuantizeTensorToFloat8Kwargs,
    QuantizeTensorToInt8Kwargs,
)

from sglang_accel_plugins import AccelError, Checkpoint, LinearLayer, StoredMatrix
from sglang_accel_plugins.quant.formats.torchao.config import scheme_for
from sglang_accel_plugins.quant.formats.torchao.tensors import read as read_tensors
from sglang_accel_plugins.quant.layers.checkpoint import CheckpointLinear
from tests.support import schemes
from tests.support.layers import relative_error

DOWN = "model.layers.0.mlp.down_proj.weight"
WEIGHT = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
ROW, TENSOR = ao.PerRow(), ao.PerTensor()


def int8(granularity=ROW, **settings):
    return ao.Int8Tensor.from_hp(WEIGHT, granularity, **settings)


def fp8(granularity=ROW, weight=WEIGHT, **settings):
    return ao.Float8Tensor.from_hp(weight, granularity=granularity, **settings)


def fp8dq(granularity=ROW, **settings):
    rounding = QuantizeTensorToFloat8Kwargs(granularity=granularity, **settings)
    return fp8(granularity, act_quant_kwargs=rounding)


@pytest.fixture
def read(tmp_path):
    def run(tensor, damage=lambda tensors, metadata: None, name="a.weight"):
        tensors, metadata = flatten_tensor_state_dict({name: tensor})
        damage(tensors, metadata)
        save_file(tensors, tmp_path / "model.safetensors", metadata)
        [(found, weight)] = read_tensors([str(tmp_path / "model.safetensors")], tensors.items())
        assert found == name
        return weight

    return run


def int4_weight(packing):
    file = str(schemes.INT4_CHECKPOINTS / packing / "model.safetensors")
    known = load_file(schemes.INT4_CHECKPOINTS / packing / "down_proj.known")
    return dict(read_tensors([file], reversed(load_file(file).items())))[DOWN], known


def test_tiles_hold_what_torchaos_kernel_reads_in_them():
    weight, known = int4_weight("tile_packed_to_4d")
    assert (weight.shape, weight.scheme.name) == ((64, 128), "int4wo-32")
    assert torch.equal(weight.decode().bfloat16(), known["product"])


def test_plain_int4_is_within_half_a_step_of_its_source():
    weight, known = int4_weight("plain")
    groups = known["weight"].float().view(64, 4, 32)
    step = (groups.amax(2, True) - groups.amin(2, True)) / 15
    # The scale and the zero are rounded to bf16, and a code is up to 8 steps from the zero.
    assert ((weight.decode().view(64, 4, 32) - groups).abs() <= step * (0.5 + 16 / 256)).all()


@pytest.mark.parametrize(
    ("tensor", "scheme"),
    [
        (int8(), "int8wo"),
        (int8(TENSOR), "int8wo"),
        (int8(act_quant_kwargs=QuantizeTensorToInt8Kwargs(ROW)), "int8dq"),
        (fp8(), "fp8wo"),
        (fp8(TENSOR), "fp8wo"),
        (fp8dq(hp_value_lb=1e-12), "fp8dq-per_row"),
        (fp8dq(TENSOR), "fp8dq-per_tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_8_bit_tensors(read, tensor, scheme):
    weight = read(tensor)
    assert weight.scheme.name == scheme
    assert torch.equal(weight.decode(), tensor.dequantize())


def test_row_of_zeros_that_torchao_saved_as_nan(read):
    tensor = fp8(weight=WEIGHT * (torch.arange(16) != 3)[:, None])
    assert tensor.dequantize()[3].isnan().all()
    assert torch.equal(read(tensor).decode(), tensor.dequantize().nan_to_num(0))


ASYMMETRIC = ao.MappingType.ASYMMETRIC
OTHER_FORMATS = {
    "IntxUnpackedToInt8Tensor": ao.IntxUnpackedToInt8Tensor.from_hp(WEIGHT, (1, 32), torch.int4),
    "asymmetric int8": int8(mapping_type=ASYMMETRIC),
    "mapping_type ASYMMETRIC": int8(act_quant_kwargs=QuantizeTensorToInt8Kwargs(ROW, ASYMMETRIC)),
    "granularity PerTensor": int8(act_quant_kwargs=QuantizeTensorToInt8Kwargs(TENSOR)),
    r"other parts \(act_pre_scale": int8(act_pre_scale=torch.ones(64)),
    r"scale of a.weight is torch.float32 of shape \(16, 2\)": int8(ao.PerGroup(32)),
    "qdata of a.weight is torch.float8_e5m2": fp8(float8_dtype=torch.float8_e5m2),
    "hp_value_ub 1200": fp8dq(hp_value_ub=1200.0),
    "reads only matrices": fp8(weight=WEIGHT.view(2, 8, 64)),
}


@pytest.mark.parametrize("message", OTHER_FORMATS)
def test_another_format_is_named(read, message):
    with pytest.raises(AccelError, match=message):
        read(OTHER_FORMATS[message]).decode()


DAMAGE = {
    "no scale for a.weight": lambda tensors, _: tensors.pop("a._weight_scale"),
    "not torchao's metadata": lambda _, metadata: metadata.pop("a.weight"),
    "malformed .JSONDecodeError": lambda _, metadata: metadata.update({"a.weight": "{"}),
    "malformed .TypeError": lambda _, metadata: metadata.update({"a.weight": json.dumps([1])}),
    "holds NaN or inf": lambda tensors, _: tensors["a._weight_scale"][2].fill_(torch.inf),
    "holds NaN": lambda tensors, _: tensors["a._weight_qdata"].view(torch.uint8)[2].fill_(255),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoint(read, message):
    with pytest.raises(AccelError, match=message):
        read(fp8(), DAMAGE[message]).decode()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mixer.in_proj", "_in_proj_qdata is quantized, but is no weight"),
        ("mlp.experts.gate_up_proj", "is not a fp8wo matrix for each expert"),
    ],
)
def test_quantized_parameter_that_is_no_weight(read, name, cause):
    with pytest.raises(AccelError, match=cause):
        read(fp8(), name=name)


def test_pickles_are_not_opened():
    with pytest.raises(AccelError, match="its weights are pickled"):
        list(read_tensors(["pytorch_model.bin"], iter(pytest.fail, None)))


WRONG_CONFIG = Checkpoint("torchao", "FP8DQ-PER_ROW")  # The tensors decide.


def layer_of(inputs, *shards, name="mlp.gate_up_proj", checkpoint=WRONG_CONFIG):
    layer = LinearLayer(name, inputs, shards, torch.float32, WEIGHT.device)
    return CheckpointLinear(layer, lambda shard: scheme_for(checkpoint, shard))


def give(linear, weight, first_output, rows, first_column=0):
    outputs = first_output + torch.arange(len(rows))
    linear.load_encoded(StoredMatrix("a", weight.shape, outputs, rows, first_column), weight)


def test_fused_shards_are_one_gemm_and_updates_land_in_place(read):
    linear, rows, x = layer_of(64, 8, 8), torch.arange(8), torch.randn(3, 64)
    give(linear, read(int8()), 8, rows)
    give(linear, read(int8(TENSOR)), 0, rows + 8)
    linear.complete()
    [part] = linear.parts.values()
    expected = torch.cat([int8(TENSOR).dequantize()[8:], int8().dequantize()[:8]])
    assert relative_error(linear.apply(x, None), x @ expected.T) < 1e-6

    give(linear, read(int8()), 0, rows + 8)
    linear.complete()
    linear.load(8, WEIGHT[:8] * 2)
    assert linear.parts == {0: part}
    expected = torch.cat([int8().dequantize()[8:], 2 * int8().dequantize()[:8]])
    assert relative_error(linear.apply(x, None), x @ expected.T) < 1e-6

    give(linear, read(fp8()), 0, rows)
    with pytest.raises(AccelError, match="cannot be updated in fp8wo"):
        linear.complete()
    assert relative_error(linear.apply(x, None), x @ expected.T) < 1e-6


def test_a_rank_takes_its_columns_and_their_groups():
    weight, _ = int4_weight("tile_packed_to_4d")
    linear = layer_of(64, 64)
    give(linear, weight, 0, torch.arange(64), first_column=64)
    linear.complete()
    assert torch.equal(linear.apply(torch.eye(64), None).T, weight.decode()[:, 64:])

    linear = layer_of(48, 64)
    give(linear, weight, 0, torch.arange(64), first_column=48)
    with pytest.raises(AccelError, match="at column 48, inside a group of 32"):
        linear.complete()


def test_random_weights_follow_the_config():
    modules = ((r"re:.*\.k_proj", "FP8WO"), ("attn.v_proj", None), ("_default", "INT4WO-32"))
    checkpoint = Checkpoint("torchao", "MIXED", excluded=("o_proj",), modules=modules)
    qkv = layer_of(64, 32, 16, 16, name="attn.qkv_proj", checkpoint=checkpoint)
    out = layer_of(64, 64, name="attn.o_proj", checkpoint=checkpoint)
    for linear in (qkv, out):
        linear.fill_at_random()
    assert {at: str(part.scheme) for at, part in qkv.parts.items()} == {0: "int4wo-32", 32: "fp8wo"}
    assert not out.stored_bytes
