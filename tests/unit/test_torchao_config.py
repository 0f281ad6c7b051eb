"""`sglang-accel inspect`, on the configs that transformers writes for torchao."""

import json

import pytest
import torch
import transformers
from torchao import quantization as ao

from sglang_accel_plugins import cli
from tests.support import schemes

FP8DQ = ao.Float8DynamicActivationFloat8WeightConfig


def block(quant_type, **settings):
    return json.loads(json.dumps(transformers.TorchAoConfig(quant_type, **settings).to_dict()))


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(block, *flags):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": block}))
        assert cli.main(["inspect", str(tmp_path), *flags]) == 0
        return json.loads(capsys.readouterr().out) if flags else capsys.readouterr().out

    return run


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme(inspect, scheme):
    facts = inspect(block(schemes.config(scheme), modules_to_not_convert=["lm_head"]), "--json")
    assert (facts["method"], facts["algorithm"]) == ("torchao", scheme.upper())
    assert (facts["served_by"], facts["excluded"], facts["kv_cache"]) == (
        "torchao",
        ["lm_head"],
        None,
    )


def test_defaults_of_torchao(inspect):
    assert inspect(block(FP8DQ()), "--json")["algorithm"] == "FP8DQ-PER_TENSOR"
    assert inspect(block(ao.Int4WeightOnlyConfig()), "--json")["group_size"] == 128


def test_settings_for_each_module(inspect):
    configs = {"re:.*q_proj": schemes.config("int8dq"), "lm_head": None, "_default": FP8DQ()}
    mixed = block(ao.FqnToConfig(configs))
    assert inspect(mixed, "--json")["modules"] == {
        "re:.*q_proj": "INT8DQ",
        "lm_head": None,
        "_default": "FP8DQ-PER_TENSOR",
    }
    assert "MIXED\nKV cache:   not quantized\nModules:    re:.*q_proj: INT8DQ, lm" in inspect(mixed)


INTX = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
OLD = {"default": {"_type": "Int8WeightOnlyConfig", "_version": 1, "_data": {}}}
NOT_SERVED = {
    "its format is IntxWeightOnlyConfig. The plugin serves int4wo-32": block(INTX),
    "IntxWeightOnlyConfig": block(ao.FqnToConfig({"model.embed_tokens": INTX})),
    "with groups of 16": block(ao.Int4WeightOnlyConfig(16)),
    "int4_packing_format preshuffled": block(ao.Int4WeightOnlyConfig(64, False, "preshuffled")),
    "int4_tile_packed_ntile 16": block(ao.Int4WeightOnlyConfig(int4_tile_packed_ntile=16)),
    "granularity PerGroup": block(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))),
    "weight_dtype float8_e5m2": block(ao.Float8WeightOnlyConfig(torch.float8_e5m2)),
    "activation_value_ub 100": block(FP8DQ(activation_value_ub=100.0)),
    "version 1 of Int8WeightOnlyConfig": {"quant_method": "torchao", "quant_type": OLD},
    "the pickled int4_weight_only": {"quant_method": "TorchAO", "quant_type": "int4_weight_only"},
    "malformed (KeyError: 'quant_type')": {"quant_method": "torchao"},
    "malformed (TypeError": {"quant_method": "torchao", "quant_type": {"default": [1]}},
    "not a list of names": block(FP8DQ()) | {"modules_to_not_convert": "lm_head"},
}


@pytest.mark.parametrize("reason", NOT_SERVED)
def test_another_format_is_named(inspect, reason):
    facts = inspect(NOT_SERVED[reason], "--json")
    assert reason in facts["not_served"]
    assert facts["served_by"] is None
    assert "Served by:  nobody: its " in inspect(NOT_SERVED[reason])


def test_pickled_weights(inspect, tmp_path):
    (tmp_path / "pytorch_model-00001-of-00002.bin").touch()
    assert "its weights are pickled" in inspect(block(FP8DQ()))
