"""What cannot be served stops start-up, with a message that names the cause."""

import json
import shutil

import pytest
import safetensors.torch

from sglang_accel_plugins.host import dry_run
from tests.support import packages
from tests.support.engines import CPU

ON = ["--plugin", "gemlite"]
BAD_FLAGS = {
    "scheme": (["--torchao-config", "gemlite-32-5-64"], "Unknown scheme 'gemlite-32-5-64'. Valid"),
    "group 96": (["--torchao-config", "gemlite-4-96"], "group 32, 64, 128 or a larger power"),
    "family": (["--torchao-config", "gemlit-4-64"], "gemlite-<packing>-<bits>-<group>"),
    "plugin": (["--plugin", "gemlit"], "Unknown plugin 'gemlit'. Installed plugins: "),
    "broken plugin": (["--plugin", "faulty"], "failed to load: RuntimeError: no licence"),
    "flag of the host": (["--plugin", "clashing"], "SGLang has its own --tp-size"),
    "load format": ([*ON, "--load-format", "sharded_state"], "--load-format sharded_state"),
    "offload": ([*ON, "--cpu-offload-gb", "1"], "--cpu-offload-gb works on SGLang's own copy"),
}


def flags(folder, *more):
    return {"flags": ["--model-path", str(folder), *dry_run.FLAGS, *more]}


@pytest.fixture(scope="module")
def results(host, llama, tmp_path_factory):
    site = packages.add_plugin(tmp_path_factory.mktemp("site"), "scaler", packages.SCALER)
    packages.add_plugin(site, "faulty", "raise RuntimeError('no licence')")
    packages.add_plugin(site, "clashing", packages.CLASHING)
    quantized = shutil.copytree(llama, tmp_path_factory.mktemp("fp8"), dirs_exist_ok=True)
    config = json.loads((quantized / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (quantized / "config.json").write_text(json.dumps(config))

    steps = {
        "nothing asked": flags(llama),
        "lists": flags(llama, "--plugin", "scaler,gemlite", *ON, "--down-factor", "3"),
        "quantized": flags(quantized, *ON),
        "keyword": {"engine": CPU | {"model_path": llama, "torchao_config": "gemlite-4-16"}},
        **{name: flags(llama, *bad) for name, (bad, _) in BAD_FLAGS.items()},
    }
    answers, _ = host.with_path(site).script(*steps.values())
    return dict(zip(steps, answers, strict=True))


@pytest.mark.parametrize("case", BAD_FLAGS)
def test_bad_flags(results, case):
    assert results[case]["type"] == "SystemExit"
    assert BAD_FLAGS[case][1] in results[case]["error"]


def test_bad_keyword_raises(results):
    assert results["keyword"]["type"] == "AccelError"
    assert "Unknown scheme 'gemlite-4-16'" in results["keyword"]["error"]


def test_quantized_checkpoint(results):
    assert "already quantized (fp8)" in results["quantized"]["error"]


def test_unasked_plugins_import_nothing(results):
    assert results["nothing asked"]["imported"] == []


def test_names_repeat_and_take_commas(results):
    assert results["lists"]["settings"] == {
        "plugins": ["scaler", "gemlite"],
        "no_plugins": [],
        "options": [["down_factor", 3.0]],
    }


def test_unusable_library_on_an_untested_host(new_host, llama, tmp_path):
    site = packages.add(packages.add(tmp_path, "torchao", "0.9.0"), "sglang", "9.9")
    [result], outcome = new_host.with_path(site).script(flags(llama, *ON))
    assert "not 9.9. Every seam is there, so trying it" in outcome.log
    assert "torchao 0.9.0 is not supported. Run: pip install 'torchao>=" in result["error"]


def add_host_change(folder, source):
    """A plugin of SGLang's own that runs before ours, and so changes the host that we meet."""
    return packages.add_plugin(folder, "change", source, "sglang.srt.plugins", ":change")


def test_renamed_seam(old_host, llama, tmp_path):
    rename = """
def change():
    from sglang.srt.model_executor.model_runner import ModelRunner
    ModelRunner.read_model = ModelRunner.load_model
    del ModelRunner.load_model
"""
    host = old_host.with_path(add_host_change(tmp_path, rename))
    (asked, unasked), _ = host.script(flags(llama, *ON), flags(llama))
    assert "model_runner.ModelRunner.load_model is missing" in asked["error"]
    assert "error" not in unasked


def test_rank_that_lacks_the_plugin(new_host, llama, tmp_path):
    hide_from_workers = "import os\ndef change(): os.environ['SGLANG_PLUGINS'] = 'change'"
    host = new_host.with_path(add_host_change(tmp_path, hide_from_workers))
    _, outcome = host.script({"engine": CPU | {"model_path": llama, "plugin": "gemlite"}})
    assert outcome.code != 0
    assert "1 of 1 ranks started without the gemlite plugin" in outcome.log


def test_two_plugins_want_one_layer(old_host, llama, tmp_path):
    host = old_host.with_path(packages.add_plugin(tmp_path, "scaler", packages.SCALER))
    engine = CPU | {"model_path": llama, "plugin": ["gemlite", "scaler"]}
    results, outcome = host.script({"engine": engine})
    assert results is None
    assert "gemlite and scaler each want the layer model.layers.0.mlp.down_proj" in outcome.log


def test_checkpoint_without_one_shard(new_host, llama, tmp_path):
    file = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    safetensors.torch.save_file(tensors, file)
    outcome = new_host.accel("generate", file.parent, "--device", "cpu", *ON)
    assert outcome.code != 0
    assert "no complete weight for model.layers.1.self_attn.qkv_proj (outputs 128" in outcome.log
