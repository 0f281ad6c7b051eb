"""Weight updates at run time. One that is refused leaves every rank's weights as they were."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import fp8, models, reference, schemes
from tests.support.engines import CPU, from_disk, request
from tests.support.setups import SETUPS

GENERATE = ["generate", request(models.prompts(*range(9, 25)), new_tokens=1)]
# Late in any order of loading, and its last row is only the second rank's.
LATE = "model.layers.1.self_attn.v_proj.weight"


def from_tensors(folder, **keywords):
    return ["update_from_tensors", {"file": f"{folder}/model.safetensors", **keywords}]


def from_trainer(folder):
    return ["update_from_trainer", {"file": f"{folder}/model.safetensors", "ranks": 2}]


def with_nan(folder):
    model = models.llama(seed=2).requires_grad_(False)
    model.get_parameter(LATE)[-1, -1] = torch.nan
    return models.save(model, folder)


def run(host, column, folder, refused, taken):
    """`refused` has each call with its cause, and `taken` with the checkpoint that it brings."""
    setup, start = SETUPS[column], SETUPS[column].save(models.llama(), folder / "start")
    engine = CPU | setup.keywords | {"model_path": start, "tp_size": 2, "disable_radix_cache": True}
    calls = [step for call, _ in refused + taken for step in (call, GENERATE)]
    saving = ["try_saving", {"path": str(folder / "saved")}]
    results, outcome = host.script({"engine": engine, "calls": [GENERATE, *calls, saving]})
    assert results, outcome.log
    before, *answers, not_saved = results[0]["answers"]
    assert results[0]["info"]["accel_plugins"][setup.plugin]["layers"] == 8
    assert "SGLang cannot save or send them" in not_saved

    pairs = zip(answers[::2], answers[1::2], strict=True)
    for (_, cause), ((done, message, *_), after) in zip(refused, pairs, strict=False):
        assert not done
        assert cause in message
        assert message.endswith("the weights are as they were.")
        # Not bit for bit, since the prompts may fall into other batches.
        setup.assert_close(reference.engine_logprobs(after), reference.engine_logprobs(before))
    for (_, new), ((done, message, *_), after) in zip(taken, pairs, strict=True):
        assert done, message
        expected = reference.logprobs(setup.model(new, 2, outcome.statistics), after)
        setup.assert_close(reference.engine_logprobs(after), expected)


def test_quantizing_on_load(host, tmp_path):
    nan = with_nan(tmp_path / "nan")
    in_fp8 = fp8.save(models.llama(seed=2), tmp_path / "fp8", fp8.STATIC)
    packed = schemes.save(models.llama(seed=2), tmp_path / "packed", schemes.config("int8wo"))
    narrow = models.save(models.llama(hidden_size=64), tmp_path / "narrow")
    (direct := tmp_path / "direct").mkdir()
    names = ("model.norm.weight", "model.layers.0.mlp.down_proj.weight")
    save_file({name: torch.zeros(128) for name in names}, direct / "model.safetensors")
    first, second = (models.save(models.llama(seed), tmp_path / str(seed)) for seed in (3, 4))
    refused = [
        (from_disk(nan), "qkv_proj holds NaN"),
        (from_disk(in_fp8), "it is already quantized"),
        (from_disk(packed), "_weight_qdata is in a quantized format"),
        (from_disk(narrow), "It does not fit"),
        (from_tensors(nan), "qkv_proj holds NaN"),
        (from_tensors(direct, load_format="direct"), "cannot convert model.layers.0.mlp.down"),
        (from_trainer(nan), "qkv_proj holds NaN"),
    ]
    taken = [(from_tensors(first), first), (from_trainer(second), second)]
    run(host, "gemlite", tmp_path, refused, taken)


def test_fp8_checkpoint(old_host, tmp_path):
    plain = models.save(models.llama(seed=2), tmp_path / "plain")
    other = fp8.save(models.llama(seed=2), tmp_path / "other", fp8.PER_TOKEN)
    good = fp8.save(models.llama(seed=2), tmp_path / "good", fp8.STATIC)
    bad = shutil.copytree(good, tmp_path / "bad")
    fp8.change_tensors(bad, {f"{LATE}_scale": torch.tensor(0.0)})
    refused = [
        (from_disk(plain), "cannot change which layers are in FP8"),
        (from_tensors(plain), "cannot change which layers are in FP8"),
        (from_disk(other), "Check quant_algo"),
        (from_disk(bad), "v_proj.weight_scale holds 0.0"),
    ]
    run(old_host, "modelopt-fp8", tmp_path, refused, [(from_tensors(good), good)])


def test_torchao_checkpoint(new_host, tmp_path):
    other = schemes.save(models.llama(seed=2), tmp_path / "other", schemes.config("fp8wo"))
    good = SETUPS["torchao checkpoint"].save(models.llama(seed=2), tmp_path / "good")
    refused = [
        (from_disk(other), "cannot change a layer's scheme"),
        (from_disk(with_nan(tmp_path / "nan")), "v_proj holds NaN"),
    ]
    run(new_host, "torchao checkpoint", tmp_path, refused, [(from_disk(good), good)])


def test_pipeline_stages_need_only_their_own_part_of_a_tied_model(new_host, tmp_path):
    config = transformers.Qwen3Config(**models.SMALL, head_dim=32, tie_word_embeddings=True)
    first, second = (models.save(models.build(config, n), tmp_path / str(n)) for n in (0, 1))
    engine = CPU | {"model_path": first, "plugin": "gemlite", "pp_size": 2}
    [result], _ = new_host.script({"engine": engine, "calls": [from_disk(second), GENERATE]})
    reference.assert_matches(result["answers"][1], reference.load(second, bits=4))
    # Both stages' 294,912 weights, at half a byte and two fp32 numbers for each 64.
    assert result["info"]["accel_plugins"]["gemlite"]["weight_bytes"] == 294_912 * (0.5 + 8 / 64)


@pytest.mark.parametrize("stage", [0, 1])
def test_pipeline_stages_cannot_agree_so_the_engine_stops(old_host, llama, tmp_path, stage):
    model = models.llama(seed=2).requires_grad_(False)
    model.model.layers[stage].mlp.up_proj.weight[0, 0] = torch.inf
    engine = CPU | {"model_path": llama, "plugin": "gemlite", "pp_size": 2}
    calls = [from_disk(models.save(model, tmp_path)), GENERATE]
    results, outcome = old_host.script({"engine": engine, "calls": calls})
    assert results is None
    assert "A pipeline stage refused an update" in outcome.log
