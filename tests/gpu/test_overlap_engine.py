"""The te-overlap plugin in the real engine at TP 2, on one shared GPU and on two."""

import json

import pytest
import torch

from sglang_accel_plugins.te_overlap.install import te_problems
from tests.support import fp8, models, packages, ranks, reference
from tests.support.engines import GPU, request

SHARE_ONE_GPU = """
def change():
    import contextlib, os
    from sglang.srt.distributed import bootstrap
    from sglang.srt.entrypoints import engine

    engine.maybe_reindex_device_id = lambda gpu_id: contextlib.nullcontext(0)
    os.environ["NCCL_HOSTID"] = str(os.getpid())
    if os.environ.get("GLOO"):
        bootstrap.get_default_distributed_backend = lambda device: "gloo"
"""
BATCHES = [(50,), (1023,), (1024,), (700, 611), (1500, 1400)]


@pytest.mark.parametrize(
    "shared",
    [
        pytest.param("gloo", marks=pytest.mark.gpu),
        pytest.param("nccl", marks=pytest.mark.gpu),
        pytest.param(False, marks=pytest.mark.gpus, id="several GPUs"),
    ],
)
@pytest.mark.parametrize(
    ("backend", "weights"),
    [
        ("torch", "16-bit"),
        ("torch", "4-bit"),
        ("torch", "FP8"),
        ("torch", "SGLang's FP8"),
        ("te", "16-bit"),
        ("te", "FP8"),
    ],
)
def test_scores(old_host, tmp_path, shared, backend, weights):
    if backend == "te" and te_problems():
        pytest.skip(str(te_problems()[0]))
    model, folder = models.trained_llama("cuda").requires_grad_(False), tmp_path / "model"
    engine = GPU | {"model_path": str(folder), "dtype": "bfloat16", "tp_size": 2}
    engine |= {"enable_te": True, "te_backend": backend}
    engine |= {
        "chunked_prefill_size": 1536,
        "disable_custom_all_reduce": bool(shared),
        "disable_cuda_graph": shared == "gloo",
    }
    place = {"dtype": torch.bfloat16, "device": "cuda"}
    if "FP8" in weights:
        fp8.save(model, folder, fp8.STATIC)
        exact, rounded = fp8.load(folder, 2, device="cuda"), fp8.load(folder, 2, **place)
        if weights != "FP8":
            as_sglangs_fp8(folder)
    else:
        models.save(model, folder)
        bits = 4 if weights == "4-bit" else None
        engine |= {"torchao_config": "gemlite-4-64"} if bits else {}
        exact, rounded = (reference.load(folder, bits, ranks=2, **place) for _ in range(2))
        exact.float()

    host = (
        old_host.with_path(packages.add_host_change(tmp_path, SHARE_ONE_GPU))
        if shared
        else old_host
    )
    calls = [["generate", request(models.prompts(*batch), 4)] for batch in BATCHES]
    variables = ranks.ONE_GPU | {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"} if shared else {}
    variables |= {"GLOO": "1", "SGLANG_NCCL_SO_PATH": "/dev/null"} if shared == "gloo" else {}
    results, outcome = host.script(
        {"engine": engine, "calls": calls}, dry=False, variables=variables
    )
    assert outcome.code == 0
    assert "error" not in results[0], results

    answers = [answer for batch in results[0]["answers"] for answer in batch]
    right = reference.logprobs(exact, answers)
    error = float((reference.engine_logprobs(answers) - right).abs().mean())
    yardstick = float((reference.logprobs(rounded, answers) - right).abs().mean())
    info = results[0]["info"]
    report = info["accel_plugins"]["te-overlap"]
    print("MEAN ERRORS", backend, weights, error, yardstick, report)
    assert error < 2 * yardstick
    assert (report["backend"], report["layers"]) == (backend, 8)
    assert info["internal_states"][0]["accel_counters"]["te-overlap"]["prefills"] >= 3
    assert f"the {backend} backend has not been run on several GPUs" in outcome.log


def as_sglangs_fp8(folder):
    """The same tensors under `quant_method: fp8`, where the host fuses norms and quantization."""
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    (folder / "config.json").write_text(json.dumps(config))
