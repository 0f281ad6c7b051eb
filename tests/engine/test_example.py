"""The plugin of docs/writing-a-plugin.md, which ci/test installs as a package of its own."""

import os
import shlex

import pytest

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
