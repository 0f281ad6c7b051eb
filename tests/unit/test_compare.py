"""What `sglang-accel compare` tries, and what it makes of its figures."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.cli import isolated
from sglang_accel_plugins.cli.compare import accuracy, chart, choice, results, variants
from sglang_accel_plugins.core import requirements
from tests.support.schemes import INT4_CHECKPOINTS

ODD_NAME = "<b>&\x1b[2J\né"


def run(name, milliseconds, size, perplexity, agreement=0.9):
    times = {kind: {"median": milliseconds} for kind in ("prefill_ms", "decode_step_ms")}
    scores = {"perplexity_rise": perplexity / 10 - 1, "top1_agreement": agreement}
    return {
        "name": name,
        "command": f"serve {name}",
        "batches": {"1": times},
        "accel_plugins": {"p": {}},
        "weight_bytes": size << 20,
        "load_peak_bytes": None,
        "accuracy": {"perplexity": perplexity, **scores},
    }


def beside_stock(*others):
    runs = [run("stock", 8, 2000, 10, agreement=1), *others]
    return [each | {"ratios": results.ratios(each, runs[0], 4)} for each in runs]


def test_table():
    runs = beside_stock(run(ODD_NAME, 2, 800, 10.5), {"name": "--y", "error": "No."})
    assert results.table(runs).splitlines() == [
        "prefill  decode step                                top-1",
        "batch 1      batch 1    weights     perplexity  agreement",
        "8.00 ms      8.00 ms  2,000 MiB          10.00     100.0%  stock",
        r"  0.25x        0.25x      0.40x  10.50 (+5.0%)      90.0%  <b>&\x1b[2J\né",
        "      -            -          -              -          -  --y failed: No.",
        "",
        "Ratios are time or memory over stock's: less is better.",
    ]


def test_variants_go_on_without_stock():
    runs = [{"name": "stock", "error": "No."}, run("--x", 2, 800, 10)]
    runs = [each | {"ratios": results.ratios(each, runs[0], 4)} for each in runs]
    assert results.table(runs[:1]) == "stock failed: No."
    assert results.table(runs).splitlines()[-1].startswith("2.00 ms      2.00 ms  800 MiB")
    assert choice.choose(runs, "speed", 5)["command"] is None
    assert ElementTree.fromstring(chart.draw(runs[:1], "", None))[-1].text == "stock failed: No."


def test_chart_has_bars_to_scale_and_names_as_text():
    svg = ElementTree.fromstring(chart.draw(beside_stock(run(ODD_NAME, 2, 800, 10)), "m", ODD_NAME))
    assert r"Best choice: <b>&\x1b[2J\né" in [text.text for text in svg.iterfind("{*}text")]
    stock, variant = (float(bar.get("width")) for bar in svg.findall("{*}rect")[1:3])
    assert variant / stock == 0.25


@pytest.mark.parametrize(
    ("prefer", "budget", "best"),
    [("speed", 50, "rough"), ("speed", 3, "nearer"), ("memory", 3, "small"), ("speed", 0, "stock")],
)
def test_choice(prefer, budget, best):
    runs = beside_stock(
        run("rough", 2, 500, 13),
        run("fast", 4, 1000, 10.1),
        run("nearer", 4.05, 1000, 10.2, agreement=0.95),
        run("small", 9, 700, 10.2),
        run("no gain", 7.9, 2000, 10, agreement=1),
        run("other tokens", 1, 1, 1) | {"accuracy": {"perplexity": 1}},
        {"name": "failed", "error": "No."},
    )
    assert choice.choose(runs, prefer, budget)["command"] == f"serve {best}"


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        (
            [run("rough", 2, 500, 13), run("near", 4, 500, 10.6), run("slow", 9, 500, 10.55)],
            "stock, since each variant that gains more than 2% is over that budget. The nearest "
            "miss is near: 0.50x stock's time, and +6.0% perplexity.",
        ),
        (
            [run("fine", 6, 500, 10.1), run("near", 4, 500, 10.6)],
            "0.75x stock's time, and +1.0% perplexity. The nearest miss is near: 0.50x stock's "
            "time, and +6.0% perplexity.",
        ),
        (
            [{"name": "failed", "error": "No."}],
            "stock, since no variant could be measured. 1 of 1 variants failed.",
        ),
        (
            [run("same", 8, 500, 10)],
            "stock, since no variant that was measured gains more than 2%.",
        ),
    ],
)
def test_reason(others, reason):
    assert choice.choose(beside_stock(*others), "speed", 5)["reason"].endswith(f": {reason}")


def test_scores_of_other_tokens_are_not_compared():
    scores = accuracy.Scores([1, 2], [0, 0], [1, 2])
    assert accuracy.summarize(scores, scores._replace(tokens=[1, 3])) == {
        "tokens": 2,
        "perplexity": 1,
    }


def planned(folder, *flags, baseline=None, device="cpu"):
    plan = variants.plan(["--model-path", str(folder), *flags], [], baseline, device)
    return {variant.name: variant for variant in plan}


def test_overlap_is_tried_with_several_ranks(llama, tmp_path):
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 2\n")
    for flags in (["--tp", "2"], ["--config", str(tmp_path / "serve.yaml")]):
        assert "--plugin te-overlap" in planned(llama, *flags)
    assert "--plugin te-overlap" not in planned(llama)


def test_what_this_machine_cannot_run_is_not_tried(llama, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    real, missing = requirements.installed_version, ("gemlite", "flashinfer-python")
    monkeypatch.setattr(
        requirements, "installed_version", lambda n: None if n in missing else real(n)
    )
    schemes = [f"--torchao-config {name}" for name in ("int4wo-64", "int8wo", "int8dq")]
    schemes.insert(1, f"{schemes[0]} --quantize-head")
    assert list(planned(llama, device="cuda")) == ["stock", *schemes]
    assert "Not trying gemlite. gemlite is missing. Run: pip" in capsys.readouterr().err


def test_fp8_checkpoint(tmp_path, capsys):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quant_algo": "FP8"}))
    again = "--torchao-config gemlite-32-4-64"
    fastest = (f"{again} --torchao-prefill fp8", "--plugin modelopt-fp8")
    ours = [again, *(f"{flags}{head}" for flags in fastest for head in ("", " --quantize-head"))]
    alone = planned(tmp_path)
    assert list(alone) == ["stock", *ours]
    assert alone["stock"].serving[-2:] == ["--no-plugin", "modelopt-fp8"]
    assert "add --baseline MODEL" in capsys.readouterr().err

    beside = planned(tmp_path, "--revision", "fp8", "--tp", "1", baseline="original")
    assert list(beside) == ["stock", "--no-plugin modelopt-fp8", *ours]
    assert beside["stock"].serving == ["--model-path", "original", "--tp", "1"]


def test_stock_is_no_baseline_for_a_variant_of_fp8_that_it_lacks(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quant_algo": "FP8_PB_WO"}))
    with pytest.raises(AccelError, match="--baseline MODEL"):
        planned(tmp_path)


def test_stocks_command_turns_off_what_the_shared_flags_turn_on(llama):
    assert planned(llama)["stock"].serving == ["--model-path", llama]
    *_, flag, names = planned(llama, "--torchao-config=int8wo")["stock"].serving
    assert (flag, "torchao" in names.split(",")) == ("--no-plugin", True)


def test_torchao_checkpoint_needs_a_baseline():
    with pytest.raises(AccelError, match="--baseline MODEL"):
        planned(INT4_CHECKPOINTS / "plain")
    assert list(planned(INT4_CHECKPOINTS / "plain", baseline="original"))[1:] == [
        "--plugin torchao",
        "--plugin torchao --torchao-prefill fp8",
        "--plugin torchao --torchao-prefill fp8 --quantize-head",
    ]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "x\ntorch.OutOfMemoryError: CUDA out of memory.\n",
            "OutOfMemoryError: CUDA out of memory.",
        ),
        ("a.b.AccelError: Ours.\nRuntimeError: Connection closed by peer\n", "Ours."),
        ("Ignore import error: no cuda\n", "The engine stopped without a reason"),
    ],
)
def test_cause_in_the_log(log, cause):
    assert isolated.cause_in(log).startswith(cause)


HOLDS_A_LOCK = """
import multiprocessing, pathlib, signal
from sglang_accel_plugins.cli import isolated

def worker(sender):
    lock = multiprocessing.Lock()
    sender.send({"name": lock._semlock.name})
    signal.pause()

def work():
    receiver, sender = multiprocessing.Pipe()
    multiprocessing.Process(target=worker, args=(sender,)).start()
    return receiver.recv()

if __name__ == "__main__":
    print(isolated.run(pathlib.Path(__file__ + ".log"), work)["name"])
"""


def test_a_killed_engines_locks_are_freed_without_a_word_after_the_choice(tmp_path):
    (script := tmp_path / "script.py").write_text(HOLDS_A_LOCK)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert done.stdout.startswith("/mp-")
    assert not Path("/dev/shm", f"sem.{done.stdout.strip()[1:]}").exists()


def test_text_that_is_calibrated_on_is_not_scored(tmp_path):
    (file := tmp_path / "own.txt").write_bytes(accuracy.SCORING_TEXT.read_bytes())
    for scored in (None, file):
        with pytest.raises(AccelError, match="both calibrated on and scored"):
            accuracy.check_unseen(scored, str(file))
    accuracy.check_unseen(file, "none")
