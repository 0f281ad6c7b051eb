"""The flashinfer plugin in the real engine on a GPU, beside stock."""

import pytest
import torch

from tests.support import families, fp8, models, profiles, reference
from tests.support.engines import GPU, request
from tests.support.norm_act import slow_at_few_tokens

pytestmark = pytest.mark.gpu

# The last batch is too long for a prefill graph, so a profile shows its operators by name.
BATCHES = [models.prompts(50), models.prompts(*range(40, 52)), models.prompts(700, 611)]
CALLS = [["generate", request(batch, new_tokens=24)] for batch in BATCHES]


def serve(host, folder, calls=CALLS, variables=None, **settings):
    engine = GPU | {"model_path": str(folder), "dtype": "float16", "plugin": "flashinfer"}
    step = {"engine": engine | settings, "calls": calls}
    results, outcome = host.script(step, dry=False, variables=variables)
    assert outcome.code == 0
    answers = [answer for batch in results[0]["answers"] if batch for answer in batch]
    return answers, results[0]["info"]["accel_plugins"], outcome.log


def distance(answers, model, other=None):
    """The mean distance from `model` of the engine's scores, or of another model's."""
    scores = reference.logprobs(other, answers) if other else reference.engine_logprobs(answers)
    return float((scores - reference.logprobs(model, answers)).abs().mean())


def prompt_scores(answers):
    scored = (answer["meta_info"]["input_token_logprobs"][1:] for answer in answers)
    return torch.tensor([score for tokens in scored for score, *_ in tokens])


@pytest.mark.parametrize("family", families.FAMILIES)
def test_same_scores_with_and_without(old_host, tmp_path, family):
    folder, profile = tmp_path / "model", tmp_path / "profile"
    model = families.save(family, folder).cuda()
    dtype = "bfloat16" if family.startswith("gemma") else "float16"
    calls = profiles.around(CALLS, profile, ["CPU", "GPU"])
    ours, report, _ = serve(old_host, folder, calls, dtype=dtype)
    stock, _, _ = serve(old_host, folder, dtype=dtype, plugin=[])

    between = float((prompt_scores(ours) - prompt_scores(stock)).abs().mean())
    errors = {"ours": distance(ours, model), "stock": distance(stock, model), "between": between}
    print("MEAN ERRORS", family, errors)
    # The yardstick is what 16-bit arithmetic costs stock.
    assert max(errors["ours"], errors["between"]) < 1.5 * errors["stock"] < 0.1

    assert report["flashinfer"]["backend"] == "flashinfer"
    assert report["flashinfer"]["layers"] == families.FAMILIES[family][-1] + 2
    events = profiles.events(profile)
    for operator in ("norm", "add_norm", "gate"):
        assert events[f"sglang_accel::flashinfer_{operator}"]
    kernels = {name.lower(): n for name, n in events.items() if "flashinfer" in name}
    print("KERNELS", {name[:120]: count for name, count in kernels.items()})
    steps = 3 * 23
    assert sum(n for name, n in kernels.items() if "rmsnorm" in name) >= 5 * steps
    slow = slow_at_few_tokens()  # Then only the long prefills are FlashInfer's.
    gates = sum(n for name, n in kernels.items() if "act_and_mul" in name)
    assert gates >= (2 if slow else 2 * steps)
    notes = {"SGLang's faster kernel under 256 rows": 2} if slow else {}
    assert report["flashinfer"]["notes"] == notes


def test_with_torch_compile(new_host, tmp_path):
    settings = {"enable_torch_compile": True, "torch_compile_max_bs": 16}
    model = families.save("llama", tmp_path).cuda()
    answers, _, log = serve(new_host, tmp_path, variables={"TORCH_LOGS": "graph_code"}, **settings)
    for operator in ("norm", "add_norm", "gate"):
        assert f"torch.ops.sglang_accel.flashinfer_{operator}" in log
    rounded = reference.load(tmp_path, dtype=torch.float16, device="cuda")
    errors = distance(answers, model), distance(answers, model, rounded)
    print("MEAN ERRORS", errors)
    assert errors[0] < 2 * errors[1]


def test_with_gemlite(old_host, tmp_path):
    families.save("llama", tmp_path)
    answers, report, _ = serve(
        old_host, tmp_path, torchao_config="gemlite-4-64", calibration="none"
    )
    assert (report["gemlite"]["layers"], report["flashinfer"]["layers"]) == (8, 7)
    rounded = reference.load(tmp_path, bits=4, dtype=torch.float16, device="cuda")
    exact = reference.load(tmp_path, bits=4, dtype=torch.float16, device="cuda").float()
    assert distance(answers, exact) < 2 * distance(answers, exact, rounded)


def test_with_modelopt_fp8(old_host, tmp_path):
    fp8.save(models.trained_llama("cuda").requires_grad_(False), tmp_path, fp8.STATIC)
    answers, report, _ = serve(old_host, tmp_path)
    fused = report["modelopt-fp8"]
    assert (fused["fused_norms"], fused["fused_activations"]) == (4, 2)
    assert (report["flashinfer"]["norms"], report["flashinfer"]["activations"]) == (1, 0)
    exact = fp8.load(tmp_path, device="cuda")
    rounded = fp8.load(tmp_path, dtype=torch.float16, device="cuda")
    assert distance(answers, exact) < 2 * distance(answers, exact, rounded)
