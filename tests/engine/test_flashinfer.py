"""The flashinfer plugin in the real engine, where it runs its operators on the references."""

import pytest
import torch
import transformers

from tests.support import calibrated, families, fp8, models, profiles, reference
from tests.support.engines import CPU, request

GENERATE = ["generate", request(models.prompts(1, 9, 70))]


def engine(folder, **settings):
    return CPU | {"model_path": str(folder), "plugin": ["flashinfer"]} | settings


@pytest.mark.parametrize("family", families.FAMILIES)
def test_same_scores_with_and_without(either_host, tmp_path, family):
    model = families.save(family, tmp_path / "model")
    calls = profiles.around([GENERATE], tmp_path / "profile", ["CPU"])
    (stock, ours), _ = either_host.script(
        {"engine": engine(tmp_path / "model", plugin=[]), "calls": [GENERATE]},
        {"engine": engine(tmp_path / "model"), "calls": calls},
    )

    scores = reference.engine_logprobs(ours["answers"][1])
    expected = reference.engine_logprobs(stock["answers"][0])
    torch.testing.assert_close(scores, expected, atol=2e-5, rtol=0)
    reference.assert_matches(ours["answers"][1], model)

    norms = families.FAMILIES[family][-1]
    own_kernel = {"SGLang has one kernel for the q and k norms": 4} if family == "qwen3" else {}
    assert stock["info"]["accel_plugins"] == {}
    assert ours["info"]["accel_plugins"]["flashinfer"] == {
        "backend": "reference",
        "norms": norms,
        "activations": 2,
        "layers": norms + 2,
        "left_alone": own_kernel,
        "notes": {},
        "ranks": 1,
    }
    # Every layer that the report counts ran in every step.
    events = profiles.events(tmp_path / "profile")
    ran = [events[f"sglang_accel::flashinfer_{name}"] for name in ("norm", "add_norm", "gate")]
    steps = ran[2] // 2
    assert steps >= 6
    assert ran[0] + ran[1] == norms * steps


def test_with_the_other_plugins(old_host, llama, tmp_path):
    static = fp8.save(models.llama(), tmp_path, fp8.STATIC)
    many = ["generate", request(models.prompts(*range(1, 25)), new_tokens=2)]
    (packed, stored), outcome = old_host.script(
        {"engine": engine(llama, torchao_config="gemlite-4-64", tp_size=2), "calls": [GENERATE]},
        {"engine": engine(static), "calls": [many]},
    )

    reference.assert_matches(packed["answers"][0], calibrated.load(llama, outcome.statistics))
    report = packed["info"]["accel_plugins"]
    assert (report["gemlite"]["layers"], report["flashinfer"]["layers"]) == (8, 7)

    expected = reference.logprobs(fp8.load(static), stored["answers"][0])
    fp8.assert_matches(reference.engine_logprobs(stored["answers"][0]), expected)
    fused, rest = (stored["info"]["accel_plugins"][name] for name in ("modelopt-fp8", "flashinfer"))
    assert (fused["fused_norms"], fused["fused_activations"]) == (4, 2)
    assert (rest["norms"], rest["activations"]) == (1, 0)
    assert rest["left_alone"] == {"fused into the quantized layer after it": 4}


def test_deterministic_inference_is_refused(host, llama):
    settings = {"enable_deterministic_inference": True, "attention_backend": "triton"}
    (result,), _ = host.script({"engine": engine(llama, **settings)})
    assert "Deterministic inference needs SGLang's own norms" in result["error"]


def test_model_without_such_layers_is_refused_before_its_weights_load(old_host, tmp_path):
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=2)
    folder = models.save(models.build(config), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    results, outcome = old_host.script({"engine": engine(folder)})
    assert results is None
    assert "The flashinfer plugin can take no layer of this model" in outcome.log
