"""The files of `tune` and `quantize`, when their writers are killed or run at once."""

import json
import multiprocessing
import os
import resource
import signal
from pathlib import Path

from sglang_accel_plugins import cli
from sglang_accel_plugins.tuning.cache import TuningCache
from tests.support import fp8

FORK = multiprocessing.get_context("fork")
PLANS = [{str(tokens): kernel * 9 for tokens in range(500)} for kernel in "ab"]


def test_tuner_killed_in_mid_write_leaves_the_earlier_plan(tmp_path, caplog):
    cache = TuningCache(tmp_path, "Some GPU", {})
    assert cache.put("shape", PLANS[0])

    def tune():
        """The OS kills this process once it has written 1,000 bytes of a file."""
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cache.put("shape", PLANS[1])

    tuner = FORK.Process(target=tune, daemon=True)
    tuner.start()
    tuner.join(60)
    assert tuner.exitcode == -signal.SIGXFSZ
    assert 1000 in [file.stat().st_size for file in cache.folder.iterdir()]
    assert cache.get("shape", dict) == PLANS[0]
    assert cache.put("shape", PLANS[1])
    assert cache.get("shape", dict) == PLANS[1]
    assert not caplog.text


def test_two_tuners_write_one_plan_at_once(tmp_path, monkeypatch):
    cache, seen = TuningCache(tmp_path, "Some GPU", {}), []

    def replace_after_another_tuner(draft, target):
        monkeypatch.undo()
        assert cache.put("shape", PLANS[1])
        seen.append(cache.get("shape", dict))
        return draft.replace(target)

    monkeypatch.setattr(Path, "replace", replace_after_another_tuner)
    assert cache.put("shape", PLANS[0])
    assert [*seen, cache.get("shape", dict)] == [PLANS[1], PLANS[0]]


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
