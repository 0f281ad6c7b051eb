"""The te-overlap plugin in the real engine at TP 2 over NCCL, on one shared GPU and on two."""

import json

import pytest
import torch

from sglang_accel_plugins.te_overlap.install import te_problems
from tests.support import fp8, models, one_gpu, packages, reference
from tests.support.engines import GPU, request

pytestmark = pytest.mark.parametrize(
    "shared",
    [
        pytest.param(True, marks=pytest.mark.gpu, id="one GPU"),
        pytest.param(False, marks=pytest.mark.gpus, id="several GPUs"),
    ],
)
# The prefills that each makes overlap. 1,000 tokens do, since their CUDA graph is that of 1,024.
BATCHES = {(50,): 0, (1000,): 1, (1024,): 1, (1025,): 1, (1536 + 400,): 1}


def check(host, folder, shared, backend, weights, **settings):
    if backend == "te" and te_problems():
        pytest.skip(str(te_problems()[0]))
    engine, exact, rounded = save(folder / "model", weights)
    engine |= {"tp_size": 2, "enable_te": True, "te_backend": backend, "chunked_prefill_size": 1536}
    variables = {}
    if shared:
        host = host.with_path(packages.add_host_change(folder, one_gpu.SHARE_ONE_GPU))
        engine["disable_custom_all_reduce"] = True
        variables = one_gpu.ENGINE_VARIABLES | (
            one_gpu.variables_for_te() if backend == "te" else {}
        )
    calls = [["generate", request(models.prompts(*batch), 4)] for batch in BATCHES]
    step = {"engine": engine | settings, "calls": calls}
    results, outcome = host.script(step, dry=False, variables=variables)
    assert outcome.code == 0

    answers = [answer for batch in results[0]["answers"] for answer in batch]
    right = reference.logprobs(exact, answers)
    error = float((reference.engine_logprobs(answers) - right).abs().mean())
    yardstick = float((reference.logprobs(rounded, answers) - right).abs().mean())
    info = results[0]["info"]
    report, counters = (
        info["accel_plugins"]["te-overlap"],
        info["internal_states"][0]["accel_counters"],
    )
    print("MEAN ERRORS", backend, weights, error, yardstick, counters, report)
    assert error < 2 * yardstick
    assert (report["backend"], report["layers"]) == (backend, 8)
    assert report.get("te_layers") == (8 if backend == "te" else None)
    assert counters["te-overlap"]["prefills"] == sum(BATCHES.values())


def save(folder, weights):
    """The engine's settings, and the same model under transformers in fp32 and in bf16."""
    model = models.trained_llama("cuda").requires_grad_(False)
    engine = GPU | {"model_path": str(folder), "dtype": "bfloat16"}
    place = {"dtype": torch.bfloat16, "device": "cuda"}
    if "FP8" not in weights:
        models.save(model, folder)
        bits = 4 if weights == "4-bit" else None
        exact, rounded = (reference.load(folder, bits, ranks=2, **place) for _ in range(2))
        return (
            engine | ({"torchao_config": "gemlite-4-64", "calibration": "none"} if bits else {}),
            exact.float(),
            rounded,
        )

    fp8.save(model, folder, fp8.STATIC)
    exact, rounded = fp8.load(folder, 2, device="cuda"), fp8.load(folder, 2, **place)
    if weights == "stock FP8":  # Under this method, the host's norms hand on FP8 themselves.
        (folder / "hf_quant_config.json").unlink()
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
        (folder / "config.json").write_text(json.dumps(config))
    return engine, exact, rounded


@pytest.mark.parametrize(
    ("backend", "weights"),
    [
        ("torch", "16-bit"),
        ("torch", "4-bit"),
        ("torch", "FP8"),
        ("torch", "stock FP8"),
        ("te", "16-bit"),
        ("te", "FP8"),
    ],
)
def test_with_cuda_graphs(old_host, tmp_path, shared, backend, weights):
    check(old_host, tmp_path, shared, backend, weights)


def test_with_torch_compile(new_host, tmp_path, shared):
    settings = {"enable_torch_compile": True, "torch_compile_max_bs": 1}
    check(new_host, tmp_path, shared, "torch", "16-bit", **settings)
