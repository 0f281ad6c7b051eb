"""What cannot be served stops start-up, with a message that names the cause."""

import json
import shutil

import pytest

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
LEFT_TO_HOST = {
    "NVFP4": ("NVFP4", [], "its algorithm is NVFP4"),
    "AWQ": ("W4A16_AWQ", [], "its algorithm is W4A16_AWQ"),
    "16-bit": (None, ["--quantization", "modelopt"], "ModelOpt"),
    "other method": ("FP8", ["--quantization", "modelopt_fp4"], "asks for modelopt_fp4"),
    "offloaded": ("FP8", ["--cpu-offload-gb", "1"], "which the modelopt-fp8 plugin replaces"),
    "LoRA": (
        "FP8",
        ["--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "all"],
        "does not serve LoRA",
    ),
    "LoRA by its paths": ("FP8", ["--lora-paths", "own=adapter"], "does not serve LoRA"),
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

    def modelopt(algorithm):
        folder = shutil.copytree(llama, tmp_path_factory.mktemp("modelopt"), dirs_exist_ok=True)
        content = {"quantization": {"quant_algo": algorithm}}
        (folder / "hf_quant_config.json").write_text(json.dumps(content))
        return folder

    folders = {name: modelopt(name) for name in ("FP8", "NVFP4", "W4A16_AWQ", "FP8_PB_WO")} | {
        None: llama
    }
    steps = {
        **{case: flags(folders[name], *more) for case, (name, more, _) in LEFT_TO_HOST.items()},
        **{
            f"named, {case}": flags(folders[name], *more, "--plugin", "modelopt-fp8")
            for case, (name, more, _) in LEFT_TO_HOST.items()
        },
        "only ours": flags(folders["FP8_PB_WO"], "--lora-paths", "own=adapter"),
        "served": flags(folders["FP8"], "--quantization", "modelopt_fp8"),
        "turned off": flags(folders["FP8"], "--no-plugin", "modelopt-fp8"),
        "gemlite on FP8": flags(folders["FP8"], "--torchao-config", "gemlite-8-64"),
        "both on FP8": flags(folders["FP8"], *ON, "--plugin", "modelopt-fp8"),
        "nothing asked": flags(llama),
        "lists": flags(llama, "--plugin", "scaler,gemlite", *ON, "--down-factor", "3"),
        "quantized": flags(quantized, "--torchao-config", "int8wo"),
        "keyword": {"engine": CPU | {"model_path": llama, "torchao_config": "gemlite-4-16"}},
        **{name: flags(llama, *bad) for name, (bad, _) in BAD_FLAGS.items()},
    }
    answers, outcome = host.with_path(site).script(*steps.values())
    return dict(zip(steps, answers, strict=True)) | {"log": outcome.log}


@pytest.mark.parametrize("case", BAD_FLAGS)
def test_bad_flags(results, case):
    assert results[case]["type"] == "SystemExit"
    assert BAD_FLAGS[case][1] in results[case]["error"]


def test_bad_keyword_raises(results):
    assert results["keyword"]["type"] == "AccelError"
    assert "Unknown scheme 'gemlite-4-16'" in results["keyword"]["error"]


def test_quantized_checkpoint(results):
    assert "already quantized (fp8)" in results["quantized"]["error"]


@pytest.mark.parametrize("case", LEFT_TO_HOST)
def test_what_modelopt_fp8_does_not_serve_goes_to_the_host_unless_it_was_named(results, case):
    reason = LEFT_TO_HOST[case][2]
    assert results[case]["settings"]["checkpoint"] is None
    told = [line for line in results["log"].splitlines() if "left to SGLang's own code" in line]
    assert any(reason in line for line in told)
    assert reason in results[f"named, {case}"]["error"]


def test_a_variant_that_the_host_lacks_is_never_left_to_it(results):
    assert "does not serve LoRA" in results["only ours"]["error"]


def test_modelopt_checkpoint_turns_its_plugin_on(results):
    assert results["served"]["settings"]["checkpoint"]["algorithm"] == "FP8"
    assert results["turned off"]["settings"]["checkpoint"] is None
    assert "already quantized (modelopt_fp8)" in results["gemlite on FP8"]["error"]
    assert "would quantize it again" in results["both on FP8"]["error"]


def test_unasked_plugins_import_nothing(results):
    assert results["nothing asked"]["imported"] == []


def test_names_repeat_and_take_commas(results):
    assert results["lists"]["settings"] == {
        "plugins": ["scaler", "gemlite"],
        "no_plugins": [],
        "options": [["down_factor", 3.0]],
        "checkpoint": None,
        "source": None,
    }


def test_unusable_library_on_an_untested_host(new_host, llama, tmp_path):
    site = packages.add(packages.add(tmp_path, "torchao", "0.9.0"), "sglang", "9.9")
    [result], outcome = new_host.with_path(site).script(flags(llama, *ON))
    assert "not 9.9. Every seam is there, so trying it" in outcome.log
    assert "torchao 0.9.0 is not supported. Run: pip install 'torchao>=" in result["error"]


def test_renamed_seam(old_host, llama, tmp_path):
    rename = """
def change():
    from sglang.srt.model_executor.model_runner import ModelRunner
    ModelRunner.read_model = ModelRunner.load_model
    del ModelRunner.load_model
"""
    host = old_host.with_path(packages.add_host_change(tmp_path, rename))
    (asked, unasked), _ = host.script(flags(llama, *ON), flags(llama))
    assert "model_runner.ModelRunner.load_model is missing" in asked["error"]
    assert "error" not in unasked


def test_rank_that_lacks_the_plugin(new_host, llama, tmp_path):
    hide_from_workers = "import os\ndef change(): os.environ['SGLANG_PLUGINS'] = 'change'"
    host = new_host.with_path(packages.add_host_change(tmp_path, hide_from_workers))
    _, outcome = host.script({"engine": CPU | {"model_path": llama, "plugin": "gemlite"}})
    assert outcome.code != 0
    assert "1 of 1 ranks started without the gemlite plugin" in outcome.log


def test_two_plugins_want_one_layer(old_host, llama, tmp_path):
    host = old_host.with_path(packages.add_plugin(tmp_path, "scaler", packages.SCALER))
    engine = CPU | {"model_path": llama, "plugin": ["gemlite", "scaler"]}
    results, outcome = host.script({"engine": engine})
    assert results is None
    assert "gemlite and scaler each want the layer model.layers.0.mlp.down_proj" in outcome.log
