"""The files of `tune` and `quantize`, when their writers are killed or run at once."""

import json
import multiprocessing
import os
import random
import signal
import time

import pytest

from sglang_accel_plugins import cli
from sglang_accel_plugins.tuning.cache import TuningCache
from tests.support import fp8

FORK = multiprocessing.get_context("fork")
PLANS = [{str(rows): kernel * 9 for rows in range(500)} for kernel in "ab"]


def test_tuners_that_share_a_cache_and_are_killed(tmp_path, caplog):
    """A dry run tunes nothing, so these store plans as tuning on a GPU does."""
    cache, chance = TuningCache(tmp_path, "Some GPU", {}), random.Random(0)
    assert cache.put("shape", PLANS[0])

    def tune(plan):
        while cache.put("shape", plan):
            pass

    for _ in range(500):
        tuners = [FORK.Process(target=tune, args=(plan,), daemon=True) for plan in PLANS]
        for tuner in tuners:
            tuner.start()
        time.sleep(0.02 + 0.01 * chance.random())
        assert cache.get("shape", dict) in PLANS
        for tuner in tuners:
            tuner.kill()
            tuner.join()
            assert tuner.exitcode == -signal.SIGKILL
        assert cache.get("shape", dict) in PLANS
        if len(list(cache.folder.glob(".*"))) >= 3:  # So many have died in mid-write.
            break
    else:
        pytest.fail("no tuner was killed as it wrote")
    assert not caplog.text


def quantize(source, out, algorithm, once_written=lambda: None):
    """In a fork, which spares each run the imports."""
    from sglang_accel_plugins.quant.algorithms import modelopt_export

    def work():
        def write(*arguments, original=modelopt_export.write):
            original(*arguments)
            once_written()

        modelopt_export.write = write
        few = ["--samples", "2", "--max-length", "16", "--device", "cpu", "--dtype", "float32"]
        os._exit(
            cli.main(["quantize", source, str(out), "--force", "--algorithm", algorithm, *few])
        )

    process = FORK.Process(target=work, daemon=True)
    process.start()
    return process


def algorithm_of(folder):
    """What the config says, once the weights have been found to agree."""
    named = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["quant_algo"]
    scale = fp8.read_tensors(folder)["model.layers.1.mlp.up_proj.weight_scale"]
    assert scale.numel() == {fp8.STATIC: 1, fp8.PER_TOKEN: 256}[named]
    assert fp8.load(folder).model.norm.weight.isfinite().all()
    return named


def test_quantize_killed_or_twice_at_once(llama, tmp_path):
    out = tmp_path / "out"

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def exit_code(process):
        process.join(120)
        return process.exitcode

    assert exit_code(quantize(llama, out, fp8.STATIC, die)) == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir()] == [".tmp"]

    together = FORK.Barrier(2, timeout=120).wait
    both = [quantize(llama, out, algorithm, together) for algorithm in (fp8.STATIC, fp8.PER_TOKEN)]
    assert 0 in [exit_code(process) for process in both]
    winner = algorithm_of(out)

    other = fp8.STATIC if winner == fp8.PER_TOKEN else fp8.PER_TOKEN
    assert exit_code(quantize(llama, out, other, die)) == -signal.SIGKILL
    assert algorithm_of(out) == winner
