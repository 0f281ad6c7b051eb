"""`Engine` keywords, with engines that follow one another in one process."""

import json

import pytest
import torch

from tests.support import models, packages, reference
from tests.support.engines import CPU, from_disk, request

GENERATE = ["generate", request(models.prompts(1, 3, 70))]
OLD_OVERRIDE = json.dumps({"architectures": ["TorchNativeLlamaForCausalLM"]})


@pytest.fixture(scope="module")
def other_llama(tmp_path_factory):
    return models.save(models.llama(seed=1), tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def in_turn(host, llama, other_llama, tmp_path_factory):
    site = packages.add_plugin(tmp_path_factory.mktemp("site"), "scaler", packages.SCALER)
    packages.add_plugin(site, "faulty", "raise RuntimeError('no licence')")
    common = CPU | {"model_path": llama, "log_level": "warning"}
    first = {"torchao_config": "gemlite-16-4-32", "json_model_override_args": OLD_OVERRIDE}
    first["calibration"] = "none"
    update = from_disk(other_llama)
    second = {"down_factor": 0.5, "torchao_config": "gemlite-4-64", "no_plugin": ["gemlite"]}
    results, outcome = host.with_path(site).script(
        {"engine": common | first, "calls": [GENERATE, update, GENERATE]},
        {"engine": common | second, "calls": [GENERATE]},
    )
    assert outcome.code == 0
    return *results, outcome.log


def test_old_architecture_override_is_served_as_llama(in_turn, llama):
    first, _, log = in_turn
    reference.assert_matches(first["answers"][0], reference.load(llama, bits=4, group=32))
    assert first["info"]["accel_plugins"]["gemlite"]["layers"] == 8
    assert "in place of TorchNativeLlamaForCausalLM" in log
    assert "Converting layers: 100%" in log


def test_updated_weights_are_quantized_too(in_turn, other_llama):
    _, (updated, *_), after = in_turn[0]["answers"]
    assert updated
    reference.assert_matches(after, reference.load(other_llama, bits=4, group=32))


def test_second_engine_has_only_its_own_plugin_with_a_strangers_keyword(in_turn, llama):
    second, model = in_turn[1], reference.load(llama)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight *= 0.5
    reference.assert_matches(second["answers"][0], model)
    [(name, report)] = second["info"]["accel_plugins"].items()
    assert (name, report["backend"], report["layers"]) == ("scaler", "scaled", 2)
    assert report["left_alone"]["not a down_proj"] == 6


def test_the_check_tells_quantized_from_stock(in_turn, llama):
    answers = in_turn[0]["answers"][0]
    stock = reference.logprobs(reference.load(llama), answers)
    assert torch.max((reference.engine_logprobs(answers) - stock).abs()) > 0.2
