"""`sglang-accel compare` and `tune`, on a GPU."""

import time

import pytest
import torch

from tests.support import calibrated, models, reference
from tests.support.comparing import FOUR_BITS, SUGGESTED, compare, scored
from tests.support.engines import ACCEL, GPU, TIMEOUT, as_flags

pytestmark = pytest.mark.gpu
FLAGS = list(as_flags(GPU | {"dtype": "float16", "log_level": "warning"}))


def test_compare_tries_what_applies_and_chooses(old_host, tmp_path):
    folder = models.save(models.trained_llama("cuda"), tmp_path / "model")
    workload = {"batch_size": [1, 16], "input_len": 256, "output_len": 64, "repeats": 3}
    options = [*as_flags(workload), "--prefer", "memory", "--accuracy-budget", 50]
    outcome, document, runs = compare(old_host, tmp_path, folder, *FLAGS, *options, device="cuda")
    print(outcome.output)
    assert (outcome.code, document["gpu"]) == (0, torch.cuda.get_device_name())
    assert {name: list(run["accel_plugins"]) for name, run in runs.items()} == SUGGESTED
    for run in runs.values():
        assert all(entry["backend"] != "reference" for entry in run["accel_plugins"].values())
        assert list(run["batches"]) == ["1", "16"]
        assert run["load_peak_bytes"] >= run["weight_bytes"] > 0

    place, statistics = (
        {"dtype": torch.float16, "device": "cuda"},
        calibrated.statistics(tmp_path / "cache", 1),
    )
    before, theirs = scored(folder, reference.load(folder, **place).float())
    after, ours = scored(folder, calibrated.load(folder, statistics, **place).float())
    packed = runs[FOUR_BITS]["accuracy"]
    # fp16 moves a log-probability by about 0.001, and may turn a near tie.
    assert runs["stock"]["accuracy"]["perplexity"] == pytest.approx(before, rel=0.003)
    assert packed["perplexity"] == pytest.approx(after, rel=0.003)
    agreement = float((ours == theirs).float().mean())
    assert packed["top1_agreement"] == pytest.approx(agreement, abs=3 / len(ours))

    best = runs[document["choice"]["name"]]
    assert best["weight_bytes"] < 0.5 * runs["stock"]["weight_bytes"]
    assert outcome.output.splitlines()[-1] == best["command"]


def test_two_tuners_share_a_cache_and_one_is_killed(old_host, llama, tmp_path):
    arguments = ["tune", llama, *FLAGS, "--plugin", "gemlite"]
    shared = {"variables": {"SGLANG_ACCEL_CACHE_DIR": str(tmp_path)}}

    def start():
        return old_host.start([*ACCEL, *arguments], dry=False, **shared)

    def stored():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.json")}

    with start() as (survivor, read):
        with start() as (victim, _):  # Leaving this block kills it.
            deadline = time.monotonic() + TIMEOUT
            while not stored():
                assert time.monotonic() < deadline, "nothing was stored"
                time.sleep(0.001)
            assert victim.poll() is None
        assert survivor.wait(TIMEOUT) == 0
        assert "Ignoring" not in read()[1]
    tuned = stored()
    assert len(tuned) == 4

    assert old_host.accel(*arguments, **shared).code == 0
    assert stored() == tuned, "a damaged file would have been tuned again"
    assert old_host.accel(*arguments, "--force", **shared).code == 0
    assert [written > tuned[file] for file, written in stored().items()] == [True] * 4
