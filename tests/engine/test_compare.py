"""`sglang-accel compare`, on the real engine."""

import json
import shlex
import shutil
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.support import calibrated, fp8, models, reference
from tests.support.comparing import FOUR_BITS, NO_RENDEZVOUS, SUGGESTED, compare, scored
from tests.support.engines import ACCEL, TIMEOUT

DRY = ("--device", "cpu")
WARM = {"variables": NO_RENDEZVOUS, "warm": True}


def test_it_tries_what_applies_and_chooses(old_host, tmp_path):
    llama = models.save(models.llama().bfloat16(), tmp_path / "model")
    outcome, document, runs = compare(old_host, tmp_path, llama, "--accuracy-budget", "50%")
    assert {name: list(run["accel_plugins"]) for name, run in runs.items()} == SUGGESTED
    assert (document["format"], document["complete"]) == (1, True)
    assert document["versions"]["sglang"] == old_host.version
    _, *progress = outcome.log.splitlines()
    assert [line.split(" ... done in ")[0][6:] for line in progress] == list(SUGGESTED)
    assert all("Measuring" in Path(run["log"]).read_text() for run in runs.values())
    figures = {(run["weight_bytes"], run["accuracy"]["perplexity"]) for run in runs.values()}
    assert len(figures) == len(runs)
    assert "The command is for a GPU" in outcome.output

    stock, packed = runs["stock"], runs[FOUR_BITS]
    before, theirs = scored(llama, reference.load(llama))
    after, ours = scored(
        llama, calibrated.load(llama, calibrated.statistics(tmp_path / "cache", 1))
    )
    assert stock["accuracy"]["perplexity"] == pytest.approx(before, rel=1e-4)
    assert packed["accuracy"] == {
        "tokens": len(ours),
        "perplexity": pytest.approx(after, rel=1e-4),
        "perplexity_rise": pytest.approx(after / before - 1, abs=1e-4),
        "top1_agreement": pytest.approx(float((ours == theirs).float().mean())),
    }
    assert packed["accuracy"]["top1_agreement"] < 0.9
    # The text is long enough for the FP8 prefill to have its part in the score.
    assert runs[f"{FOUR_BITS} --torchao-prefill fp8"]["accuracy"] != packed["accuracy"]

    # Each of 294,912 weights goes from bf16's 2 bytes to half a byte, plus 4 bytes for each 64.
    assert stock["weight_bytes"] - packed["weight_bytes"] == 294_912 * (2 - 0.5 - 4 / 64)
    times = [run["batches"]["1"]["prefill_ms"]["median"] for run in (packed, stock)]
    assert packed["ratios"]["prefill_1"] == times[0] / times[1]

    best = runs[document["choice"]["name"]]
    assert best["weight_bytes"] < 1.02 * packed["weight_bytes"]
    last = shlex.split(outcome.output.splitlines()[-1])
    assert last == ["sglang", "serve", "--model-path", llama, *best["name"].split()]
    shown = f"{stock['accuracy']['perplexity']:.2f}"
    labels = [text.text for text in ElementTree.parse(tmp_path / "out.svg").iterfind("{*}text")]
    assert {"stock", f"Best choice: {best['name']}", shown} <= set(labels)
    assert outcome.code == 0


def test_failures_are_rows_and_the_rest_go_on(new_host, llama, tmp_path):
    checkpoint = fp8.save(models.llama(), tmp_path / "it's fp8", fp8.BLOCKS)
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    fp8.change_tensors(damaged, {"model.layers.1.mlp.up_proj.weight_scale": None})
    failing = {
        "--plugin gemlit": "Unknown plugin 'gemlit'.",  # In the launcher,
        "--no-such-flag": "unrecognized arguments: --no-such-flag",  # in SGLang's parser,
        f"--model-path {damaged}": "The checkpoint has no model.layers.1.mlp.up",  # in a rank,
        "--max-total-tokens 16": "1 requests of 37 tokens do not run at once",  # and once it runs.
    }
    variants = [part for own in (*failing, "--plugin modelopt-fp8") for part in ("--variant", own)]
    outcome, document, runs = compare(
        new_host, tmp_path, checkpoint, "--baseline", llama, "--accuracy-budget", 50, *variants
    )
    for name, cause in failing.items():
        assert runs[name]["error"].startswith(cause)
        assert f"{name} failed: {cause}" in outcome.output
    before, after = (scored(llama, m)[0] for m in (reference.load(llama), fp8.load(checkpoint)))
    rise = runs["--plugin modelopt-fp8"]["accuracy"]["perplexity_rise"]
    assert rise == pytest.approx(after / before - 1, abs=1e-4)
    assert shlex.split(document["choice"]["command"])[3:] == [
        checkpoint,
        "--plugin",
        "modelopt-fp8",
    ]
    assert outcome.code == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_no_engine_is_left_behind(old_host, llama, tmp_path, number):
    # As in a terminal. Tests that a script starts in the background inherit an ignored SIGINT.
    command = ["env", "--default-signal=INT", *ACCEL]
    command += ["compare", llama, *DRY, "--json", str(tmp_path / "out.json")]
    command += ["--load-format", "dummy", "--variant", "--plugin gemlite", "--repeats", "20"]
    with old_host.start(command, dry=False, **WARM) as (process, _):
        deadline = time.monotonic() + TIMEOUT
        log = tmp_path / "out-logs" / "2.log"
        while not log.exists() or "Measuring" not in log.read_text():
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        # The workers are forks of the process that warm_start.py keeps, not our descendants.
        mark = psutil.Process(process.pid).cwd()
        engine = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == mark]
        assert len(engine) > 4
        # Its newest worker hangs, so the engine cannot come to an end by itself.
        max(engine, key=lambda each: (each.create_time(), each.pid)).suspend()
        process.send_signal(number)
        assert process.wait(30) == {signal.SIGINT: 130, signal.SIGKILL: -9}[number]
        _, alive = psutil.wait_procs(engine, timeout=5)
        assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []

    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["complete"], [run["name"] for run in document["runs"]]) == (False, ["stock"])
    assert "accuracy needs weights" in document["choice"]["reason"]
