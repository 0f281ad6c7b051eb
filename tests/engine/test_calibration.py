"""Calibration on load. test_combinations.py and test_updates.py have it beside other features."""

import json
import shutil

import torch
import transformers

from sglang_accel_plugins.host import dry_run
from tests.support import calibrated, models, published, reference
from tests.support.engines import CPU, request

GENERATE = ["generate", request(models.prompts(30), new_tokens=2)]
TEXT = "Ferries leave the north pier at ten past every hour, weather permitting."


def engine(folder, calls=(GENERATE,), **settings):
    keywords = {"model_path": str(folder), "plugin": "gemlite", "log_level": "warning"}
    return {"engine": CPU | keywords | settings, "calls": calls}


def outcome_of(result, plugin="gemlite"):
    return result["info"]["accel_plugins"][plugin]["calibration"]


def scores(result):
    return reference.engine_logprobs(result["answers"][0])


def test_smollm2_stays_near_the_unquantized_model(old_host):
    texts = published.texts()
    calls = [["generate", published.request(samples)] for samples in texts.values()]
    step = engine(
        models.smollm2(), calls, enable_return_hidden_states=True, disable_radix_cache=True
    )
    [result], _ = old_host.script(step)
    report = result["info"]["accel_plugins"]["gemlite"]
    assert (report["scheme"], report["layers"]) == ("gemlite-32-4-64", 120)
    for samples, answers in zip(texts.values(), result["answers"], strict=True):
        assert published.kl(samples, answers) <= 0.10  # HQQ has 0.25 and 0.28.


def test_statistics_are_each_ranks_inputs_on_the_users_text(host, tmp_path):
    folder = models.save(models.llama(), tmp_path / "model")
    (file := tmp_path / "own.txt").write_text(TEXT)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    calls = [["generate", request([tokens], 1) | {"logprob_start_len": -1}], GENERATE]
    settings = {"calibration": str(file), "tp_size": 2, "skip_tokenizer_init": True}
    [result], outcome = host.script(engine(folder, calls, **settings))
    assert result["answers"][0][0]["meta_info"]["cached_tokens"] == 0

    model, inputs = reference.load(folder), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):  # The text runs through plainly rounded weights.
            groups = module.weight.view(-1, 64)
            low, high = groups.aminmax(dim=1, keepdim=True)
            step = (high - low) / 15
            groups.copy_(((groups - low) / step).round() * step + low)
            module.register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0][0]}))
    model(torch.tensor([tokens]))
    for name, x in inputs.items():
        sums = [rank[calibrated.in_engine(name)] for rank in outcome.statistics]
        for own in [torch.cat(sums, 1)] if name.endswith(("o_proj", "down_proj")) else sums:
            torch.testing.assert_close(own[0], x.square().sum(0), rtol=1e-3, atol=0)
    reference.assert_matches(result["answers"][1], calibrated.load(folder, outcome.statistics))


def test_a_later_start_takes_the_cache_unless_it_is_stale_or_damaged(new_host, tmp_path):
    folder, cache = models.save(models.llama(), tmp_path / "model"), tmp_path / "cache"
    (file := tmp_path / "own.txt").write_text(TEXT)

    def start(*settings):
        steps = (engine(folder, plugin=[], torchao_config="int4wo-64", **each) for each in settings)
        results, outcome = new_host.script(*steps, variables={"SGLANG_ACCEL_CACHE_DIR": str(cache)})
        return [outcome_of(result, "torchao") for result in results], results, outcome

    outcomes, (first, later, other), _ = start({}, {}, {"calibration": str(file)})
    assert outcomes == ["measured", "cached", "measured"]
    assert torch.equal(scores(first), scores(later))
    assert not torch.equal(scores(first), scores(other))

    stored = calibrated.files(cache)[0]
    whole = stored.read_bytes()
    stored.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    outcomes, _, outcome = start({})
    assert outcomes == ["measured"]
    assert "Ignoring the calibration statistics" in outcome.log
    assert calibrated.files(cache)[-1] == stored

    models.save(models.llama(seed=1), folder)
    outcomes, [result], outcome = start({})
    assert outcomes == ["measured"]
    model = calibrated.load(folder, outcome.statistics, "int4wo-64")
    reference.assert_matches(result["answers"][0], model)


def test_where_it_cannot_run_the_weights_are_hqqs(new_host, llama, tmp_path):
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    steps = [engine(bare, skip_tokenizer_init=True), engine(llama, load_format="dummy")]
    (untokenized, dummy), outcome = new_host.script(*steps)
    reference.assert_matches(untokenized["answers"][0], reference.load(llama, bits=4))
    for result, cause in (
        (untokenized, "the model has no tokenizer"),
        (dummy, "the weights are dummy"),
    ):
        assert outcome_of(result) == f"none: {cause}"
        assert f"goes without calibration: {cause}" in outcome.log


def test_text_that_overflows_leaves_hqqs_weights(old_host, tmp_path):
    model = models.llama().requires_grad_(False)
    folder = models.save(model, tmp_path / "model")
    [token] = transformers.AutoTokenizer.from_pretrained(folder).encode("~")
    assert token not in models.prompts(30)[0]
    model.model.embed_tokens.weight[token, 0] = 1e6
    model.model.embed_tokens.weight[:token, 0] = model.model.embed_tokens.weight[token + 1 :, 0] = 0
    model.model.layers[0].input_layernorm.weight[0] = 1e19
    models.save(model, folder)
    (file := tmp_path / "own.txt").write_text("a ~ b")
    [result], outcome = old_host.script(engine(folder, calibration=str(file)))
    assert "qkv_proj got NaN or infinite inputs" in outcome_of(result)
    assert not outcome.statistics
    reference.assert_matches(result["answers"][0], reference.load(folder, bits=4))


def test_embedding_model(new_host, llama):
    [result], _ = new_host.script(engine(llama, [["encode", {"prompt": TEXT}]], is_embedding=True))
    assert outcome_of(result) == "measured"
    assert len(result["answers"][0]["embedding"]) == 128


def test_bad_text_stops_the_launcher(old_host, llama, tmp_path):
    chat, empty = tmp_path / "chat.jsonl", tmp_path / "empty.txt"
    chat.write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    empty.touch()
    refused = {
        "No such file": ("gemlite-4-64", tmp_path / "absent.txt"),
        "holds no text": ("int4wo-64", empty),
        "the model has no chat template": ("int8dq", chat),
    }
    start = ["--model-path", llama, *dry_run.FLAGS, "--torchao-config"]
    steps = ({"flags": [*start, name, "--calibration", str(f)]} for name, f in refused.values())
    for message, result in zip(refused, old_host.script(*steps)[0], strict=True):
        assert message in result["error"]
