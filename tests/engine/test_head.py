"""`--quantize-head` in the real engine. test_architectures.py loads and updates each model's."""

import pytest
import safetensors.torch
import torch

from tests.engine.test_wna16 import GENERATE, serve
from tests.support import calibrated, fp8, models, packages, reference, wna16
from tests.support.engines import CPU, as_flags, from_disk
from tests.support.setups import SETUPS


def assert_has_8_bit_head(answers, model):
    in_16_bits = reference.logprobs(model, answers)
    reference.assert_matches(answers, reference.with_8_bit_head(model))
    assert (reference.engine_logprobs(answers) - in_16_bits).abs().max() > 0.005


def test_its_own_head_on_two_ranks(old_host, tmp_path):
    """The second rank's part is padded. Calibration reads the checkpoint a second time."""
    old, new, nan, lacking = (
        models.save(models.llama(seed, vocab_size=300), tmp_path / str(seed)) for seed in range(4)
    )
    fp8.change_matching(nan, "lm_head", lambda w: w.index_fill(0, torch.tensor(299), torch.nan))
    fp8.change_matching(lacking, "lm_head", None)
    calls = [from_disk(nan), from_disk(lacking), GENERATE, from_disk(new), GENERATE]
    (with_nan, without, kept, done, updated), report, statistics = serve(
        old_host, old, calls, plugin="gemlite", quantize_head=True, tp_size=2
    )
    assert (report["scheme"], report["layers"], report["quantized_head"]) == (
        "gemlite-32-4-64",
        9,
        1,
    )
    assert report["left_alone"] == {"the embedding stays 16-bit": 1}
    assert "lm_head.weight holds NaN" in with_nan[1]
    assert "has no lm_head.weight" in without[1]
    assert done[0], done
    assert_has_8_bit_head(kept, calibrated.load(old, statistics))
    assert_has_8_bit_head(updated, calibrated.load(new, statistics))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return wna16.save(models.llama(tie_word_embeddings=True), folder)


def test_a_tied_head_follows_the_embedding(new_host, tied, tmp_path):
    tables = torch.randn(2, 256, 128) / 10
    calls = [GENERATE]
    for table, form in zip(tables, (None, "direct"), strict=True):
        safetensors.torch.save_file(
            {"model.embed_tokens.weight": table}, file := tmp_path / str(form)
        )
        calls += [["update_from_tensors", {"file": str(file), "load_format": form}], GENERATE]
    answers, report, _ = serve(new_host, tied, calls, plugin="wna16", quantize_head=True)
    assert report["quantized_head"] == 1
    for own, table in zip(answers[::2], (None, *tables), strict=True):
        model = wna16.load(tied)
        if table is not None:
            model.model.embed_tokens.weight.copy_(table)
        assert_has_8_bit_head(own, model)


LORA = ["--enable-lora", "--max-lora-rank", "8", "--lora-target-modules"]
OBSTACLES = {
    "LoRA targets it": [*LORA, "all"],
    "logits in fp32 were asked for": ["--enable-fp32-lm-head"],
    "a draft model may share it": ["--speculative-algorithm", "NGRAM"],
}


@pytest.fixture(scope="module")
def loaded(new_host, llama, tmp_path_factory):
    int8 = ["--quantize-head", "--torchao-config", "int8wo"]
    cases = {name: (llama, [*int8, *flags], []) for name, flags in OBSTACLES.items()}
    cases["LoRA elsewhere"] = llama, [*int8, *LORA, "q_proj"], []
    cases["dummy"] = llama, [*int8, "--load-format", "dummy"], []
    for name in ("modelopt-fp8", "torchao checkpoint"):
        folder = SETUPS[name].save(models.llama(), tmp_path_factory.mktemp("stored"))
        cases[name] = folder, ["--quantize-head"], []
    folder = fp8.save(models.llama(), tmp_path_factory.mktemp("fp8"), fp8.STATIC, keep=())
    cases["the checkpoint's config gives it another type"] = folder, ["--quantize-head"], []
    mocks = packages.add_host_change(tmp_path_factory.mktemp("mocks"), packages.WITHOUT_CUDA)
    return new_host.with_path(mocks).load(cases)


@pytest.mark.parametrize("cause", [*OBSTACLES, "the checkpoint's config gives it another type"])
def test_it_is_left_alone_with_the_cause(loaded, cause):
    [report] = loaded[cause]["report"].values()
    assert report["left_alone"][f"the head stays as it is, since {cause}"] == 1
    assert "quantized_head" not in report


@pytest.mark.parametrize("name", ["modelopt-fp8", "torchao checkpoint", "LoRA elsewhere", "dummy"])
def test_it_is_taken(loaded, name):
    [report], head = loaded[name]["report"].values(), loaded[name]["weights"]["lm_head.weight"]
    assert (report["layers"], report["quantized_head"]) == (9, 1)
    assert not any("head" in reason for reason in report["left_alone"])
    if name == "dummy":
        assert head.std() == pytest.approx(1e-3 / 3**0.5, rel=0.05)
    else:
        right = reference.with_8_bit_head(models.llama()).lm_head.weight
        torch.testing.assert_close(head, right)


def test_it_needs_a_plugin(old_host, llama):
    flags = as_flags(CPU | {"model_path": llama, "quantize_head": True})
    [result], _ = old_host.script({"flags": [*flags]})
    assert "--quantize-head turns on no plugin" in result["error"]
