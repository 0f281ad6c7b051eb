"""`--torchao-prefill fp8` with trained weights, in the real engine on a GPU."""

import pytest
import torch

from tests.support import calibrated, models, profiles, reference
from tests.support.engines import GPU, request

pytestmark = pytest.mark.gpu

# One prompt at a time, since the reference chooses FP8 by each prompt's length.
SHORT = ["generate", request(models.prompts(50), new_tokens=24)]
LONG = [["generate", request(models.prompts(n), new_tokens=1)] for n in (150, 700, 1500)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return models.save(models.trained_llama("cuda"), tmp_path_factory.mktemp("trained"))


def check(host, folder, traces, dtype, **settings):
    keywords = {"model_path": folder, "torchao_config": "gemlite-4-64", "torchao_prefill": "fp8"}
    calls = [SHORT, *LONG, *profiles.around(LONG[-1:], traces, ["GPU"])]
    step = {"engine": GPU | keywords | {"dtype": dtype} | settings, "calls": calls}
    [result], outcome = host.script(step, dry=False)
    report = result["info"]["accel_plugins"]["gemlite"]
    assert [report[key] for key in ("fp8_prefill", "fused_norms", "fused_activations")] == [8, 4, 2]
    kernels = profiles.events(traces)
    assert kernels["norm_kernel"] >= 4
    assert kernels["quantize_kernel"] >= 2

    short, *long = result["answers"][: 1 + len(LONG)]
    for label, answers in {"short": short, "long": [answer for [answer] in long]}.items():
        model = calibrated.load(
            folder, outcome.statistics, dtype=getattr(torch, dtype), device="cuda"
        )
        rounded = reference.logprobs(reference.with_fp8_prefill(model), answers)
        exact = reference.logprobs(model.float(), answers)
        unquantized = reference.logprobs(reference.load(folder, device="cuda"), answers)
        title = f"fp8 prefill {host.version} {dtype} {label}"
        reference.assert_as_near(title, answers, exact, rounded, unquantized)


def test_with_cuda_graphs(old_host, trained, tmp_path):
    check(old_host, trained, tmp_path, "bfloat16")


def test_with_torch_compile(new_host, trained, tmp_path):
    check(
        new_host, trained, tmp_path, "float16", enable_torch_compile=True, torch_compile_max_bs=16
    )
