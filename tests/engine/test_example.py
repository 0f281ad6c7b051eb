"""Plugins in packages of their own: that of docs/writing-a-plugin.md, and one for a new format."""

import json
import os
import shlex

import pytest
import torch
from safetensors.torch import save_file

from sglang_accel_plugins.host import dry_run
from tests.support import models, packages, reference
from tests.support.engines import CPU, request

GENERATE = ["generate", request(models.prompts(3, 40))]


def test_it_works_beside_plugins_that_cannot_be_imported(host, llama, tmp_path):
    if not (installed := os.environ.get("SGLANG_ACCEL_TEST_EXAMPLE")):
        pytest.skip("needs the example, which ci/test installs")
    packages.add_plugin(tmp_path, "raising", "raise ImportError('no library')")
    packages.add_plugin(tmp_path, "exiting", "raise SystemExit('no driver')")
    flags = ["--model-path", llama, *dry_run.FLAGS, *shlex.split("--int8-layers '*.mlp.*'")]
    (ours, stock, broken), _ = (
        host.with_path(installed)
        .with_path(tmp_path)
        .script(
            {"engine": flags, "calls": [GENERATE]},
            {"engine": CPU | {"model_path": llama}, "calls": [GENERATE]},
            {"engine": CPU | {"model_path": llama, "plugin": "exiting"}},
        )
    )

    model = reference.load(llama)
    reference.assert_matches(stock["answers"][0], model)
    assert stock["info"]["accel_plugins"] == {}
    assert broken["error"] == "The exiting plugin failed to load: SystemExit: no driver"

    for name, weight in model.named_parameters():
        if ".mlp." in name:
            step = weight.abs().amax(1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    reference.assert_matches(ours["answers"][0], model)
    report = ours["info"]["accel_plugins"]["int8-layers"]
    assert (report["backend"], report["layers"]) == ("torch", 4)
    assert report["left_alone"]["not *.mlp.*"] == 4
    sizes = [result["info"]["accel_memory"]["weight_bytes"] for result in (stock, ours)]
    assert sizes[0] - sizes[1] == 2 * (3 * 3 * 128 * 256 - 4 * (2 * 256 + 128))


def test_a_new_format_needs_only_its_reader(new_host, tmp_path):
    model, folder = models.llama().requires_grad_(False), tmp_path / "model"
    models.save(model, folder)
    tensors = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            groups = weight.unflatten(1, (-1, 32))
            steps = groups.abs().amax(2, keepdim=True) / 7
            codes = (groups / steps).round()
            groups.copy_(codes * steps)
            low, high = (codes + 8).to(torch.uint8).view(len(weight), -1, 2).unbind(2)
            tensors[name.replace("weight", "nibbles")] = low | high << 4
            tensors[name.replace("weight", "steps")] = steps[..., 0]
        else:
            tensors[name] = weight
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "nibbles"}
    (folder / "config.json").write_text(json.dumps(config))

    engine = CPU | {"model_path": str(folder), "plugin": "nibbles", "tp_size": 2}
    site = packages.add_plugin(tmp_path / "site", "nibbles", packages.NIBBLES)
    [result], _ = new_host.with_path(site).script({"engine": engine, "calls": [GENERATE]})
    reference.assert_matches(result["answers"][0], model)
    report = result["info"]["accel_plugins"]["nibbles"]
    assert (report["layers"], report["decoded"], report["fused_activations"]) == (8, 0, 2)
