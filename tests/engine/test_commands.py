"""`sglang-accel`, on the real engine.

`generate` starts every process cold, as users do.
"""

import json

from tests.support import packages

COUNTS = "fp8_prefill=0 fused_norms=4 fused_activations=2 calibration={} layers=8"
DRY = ("--device", "cpu")


def test_doctor_finds_every_seam(host, tmp_path):
    host = host.with_path(packages.add_plugin(tmp_path, "clashing", packages.CLASHING))
    outcome = host.accel("doctor", "--json")
    findings = json.loads(outcome.output)
    assert findings["host"]["problems"] == []
    assert (findings["host"]["version"], findings["host"]["tested"]) == (host.version, True)
    assert findings["plugins"]["gemlite"] == {"available": True, "problems": []}
    clashing = findings["plugins"]["clashing"]
    assert not clashing["available"]
    assert "SGLang has its own --tp-size" in clashing["problems"][0]["cause"]
    assert outcome.code == 0


def test_generate(new_host, llama):
    outcome = new_host.accel("generate", llama, *DRY, "--plugin", "gemlite", "--prompt", "[b]Hi")
    report, _, prompt, text = outcome.output.split("\n", 3)
    assert (
        f"gemlite: backend=reference scheme=gemlite-32-4-64 {COUNTS.format('measured')}" in report
    )
    assert prompt == "> [b]Hi"
    assert text.strip()
    assert outcome.code == 0


def test_tune_says_that_a_dry_run_tunes_nothing(old_host, llama):
    outcome = old_host.accel("tune", llama, *DRY, "--torchao-config", "gemlite-8-32", warm=True)
    assert (
        f"scheme=gemlite-32-8-32 {COUNTS.format('none: the weights are dummy')}" in outcome.output
    )
    assert "nothing was tuned" in outcome.output
    assert outcome.code == 0


def test_one_batch_has_the_plugin_in_every_rank(host, llama, tmp_path):
    sizes = ("--batch-size", 2, "--input", 16, "--output", 4)
    result = ("--result-filename", tmp_path / "result")
    outcome = host.accel(
        "one-batch", llama, *DRY, "--tp", 2, "--plugin", "gemlite", *sizes, *result, warm=True
    )
    assert outcome.log.count("accel plugin gemlite: backend=reference") == 2
    assert outcome.log.count("calibration=measured") == 2
    assert json.loads((tmp_path / "result").read_text())["median_decode_latency"] > 0
    assert outcome.code == 0
