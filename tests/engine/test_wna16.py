"""Checkpoints that other libraries wrote, in the real engine: as they are, and FP8 as a source."""

import json
import re
from pathlib import Path

import pytest
import torch

from sglang_accel_plugins.host.seams import TESTED_VERSIONS
from tests.support import calibrated, experts, fp8, models, reference, wna16
from tests.support.engines import CPU, as_flags, find_host, from_disk, request

GENERATE = ["generate", request(models.prompts(*range(9, 17)), new_tokens=2)]
ON = ["--plugin", "wna16"]
# Each format on each version, with one rank and with two.
CASES = {
    (0, 1): ("gptq", "awq-experts", "auto-round", "compressed-experts"),
    (0, 2): ("gptq-experts", "awq", "auto-round-awq", "compressed-act-order"),
    (1, 1): ("gptq-v2", "awq", "auto-round-v2", "compressed-act-order"),
    (1, 2): ("gptq-act-order", "awq-experts", "auto-round", "compressed"),
}


def serve(host, folder, calls=(GENERATE,), **settings):
    engine = CPU | {"model_path": str(folder), "skip_tokenizer_init": True} | settings
    results, outcome = host.script({"engine": engine, "calls": calls})
    assert results, outcome.log
    [report] = results[0]["info"]["accel_plugins"].values()
    return results[0]["answers"], report, outcome.statistics


@pytest.mark.parametrize(
    ("version", "ranks", "name"),
    [(TESTED_VERSIONS[v], ranks, name) for (v, ranks), names in CASES.items() for name in names],
)
def test_matches_what_the_library_decodes(version, ranks, name):
    folder = wna16.FOLDER / name
    split = {"tp_size": ranks, "ep_size": ranks if name == "awq-experts" else 1}
    calls = [GENERATE, from_disk(folder), GENERATE]
    (first, update, second), report, _ = serve(
        find_host(version), folder, calls, plugin="wna16", **split
    )
    assert report["layers"] == (3 if "experts" in name else 7 if name == "auto-round" else 8)
    assert (report["decoded"], report.get("expert_layers", 0)) == (0, "experts" in name)
    assert update[0], update
    for answers in (first, second):
        reference.assert_matches(answers, wna16.load(folder))


def test_act_order_with_fp8_prefill(new_host, tmp_path):
    folder = wna16.copy("gptq-act-order", tmp_path, {r".*\.1\.": None}, dynamic=None)
    config = json.loads(Path(folder, "config.json").read_text()) | {"num_hidden_layers": 1}
    Path(folder, "config.json").write_text(json.dumps(config))
    calls = [["generate", request(models.prompts(200), new_tokens=1)]]
    [answers], report, _ = serve(new_host, folder, calls, plugin="wna16", torchao_prefill="fp8")
    assert (report["fp8_prefill"], report["fused_norms"], report["fused_activations"]) == (4, 1, 1)
    model = wna16.load(folder)
    in_16_bits, plain = reference.logprobs(model, answers), model.model.layers[0].self_attn.v_proj
    reference.with_fp8_prefill(model)
    del plain.forward  # The checkpoint has it in 16 bits.
    right, ours = reference.logprobs(model, answers), reference.engine_logprobs(answers)
    assert (ours - right).abs().mean() < (in_16_bits - right).abs().mean() / 10


def test_it_is_opt_in_and_then_strict(old_host, llama, tmp_path):
    awq, odd = str(wna16.FOLDER / "awq"), wna16.copy("awq", tmp_path, version="gemv")
    given = [
        {"model_path": awq},
        {"model_path": odd},
        {"model_path": odd, "plugin": "wna16"},
        {"model_path": llama, "plugin": "wna16"},
        {"model_path": awq, "plugin": "wna16", "quantization": "awq_marlin"},
        {"model_path": awq, "torchao_prefill": "fp8"},
    ]
    results, outcome = old_host.script(*({"flags": [*as_flags(CPU | own)]} for own in given))
    assert [own["settings"]["checkpoint"] for own in results[:2]] == [None, None]
    assert "left to SGLang" not in outcome.log
    causes = ("version is gemv", "is not one", "do the same job", "turns on no plugin")
    for result, cause in zip(results[2:], causes, strict=True):
        assert cause in result["error"]


def save_blocks(model, folder, kv_cache=False):
    """As DeepSeek and Qwen publish theirs. Returns the folder, and its values in a 16-bit one."""
    plain = models.save(model, folder / "plain")
    stored, values = {}, {}
    for name, weight in fp8.read_tensors(plain).items():
        if name.endswith(("_proj.weight", "lm_head.weight")):
            scale = fp8.weight_scale(weight, fp8.BLOCKS)
            codes = fp8.to_fp8(weight, spread := fp8.spread(scale, weight.shape))
            stored |= {name: codes, f"{name}_scale_inv": scale[:, 0, :, 0]}
            values[name] = codes.float() * spread
        if kv_cache and name.endswith(("k_proj.weight", "v_proj.weight")):
            stored[f"{name.removesuffix('weight')}{name[-13]}_scale"] = torch.tensor(0.25)
    fp8.change_tensors(plain, values)
    fp8.change_tensors(models.save(model, folder / "fp8"), stored)
    described = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return wna16.with_config(folder / "fp8", described), plain


def test_block_fp8_is_calibrated_and_quantized_as_its_values_would_be(host, tmp_path):
    """The head, which stays in 16 bits, is in FP8 too."""
    folder, plain = save_blocks(experts.build("Qwen3-MoE"), tmp_path, kv_cache=True)
    calls, ranks = [from_disk(folder), GENERATE], 1 + TESTED_VERSIONS.index(host.version)
    (update, answers), report, statistics = serve(
        host, folder, calls, torchao_config="gemlite-32-4-64", tp_size=ranks
    )
    assert (report["source"], report["expert_layers"], update[0]) == ("fp8", 2, True)
    reference.assert_matches(answers, calibrated.load(plain, statistics))


@pytest.fixture(scope="module")
def loaded(new_host, tmp_path_factory):
    new, scales = lambda: tmp_path_factory.mktemp("wna16"), r"model.layers.1.mlp.up_proj.scales"
    gptq, cases = wna16.FOLDER / "gptq-act-order", {}
    doubled = wna16.copy(gptq.name, new(), {scales: lambda own: 2 * own})
    updates = [
        wna16.copy(gptq.name, new(), checkpoint_format="gptq_v2"),
        wna16.copy(gptq.name, new(), {scales: lambda own: own * torch.nan}),
        wna16.copy(gptq.name, new(), {r".*0.mlp.down_proj.g_idx": lambda own: own.flip(0)}),
        doubled,
    ]
    cases["updates"], cases["doubled"] = (gptq, ON, updates), (doubled, ON, [])
    cases["dummy"] = wna16.FOLDER / "gptq-experts", [*ON, "--load-format", "dummy"], []
    narrower = ["--json-model-override-args", '{"intermediate_size": 64}']
    cases["too large"] = wna16.FOLDER / "awq", [*ON, *narrower], []
    cases["Mixtral"] = wna16.save(experts.build("Mixtral"), new()), ON, []
    cases["KV scales"] = wna16.save(models.llama(), new(), kv_cache=True), ON, []

    pickled = Path(wna16.copy("awq-experts", new()))
    torch.save(fp8.read_tensors(pickled), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    cases["pickled"] = pickled, ON, []
    mixed = wna16.copy("compressed-experts", new(), {r".*experts.2.up_proj": None})
    fp8.change_tensors(mixed, {"model.layers.0.mlp.experts.2.up_proj.weight": torch.ones(64, 64)})
    cases["one expert in 16 bits"] = mixed, ON, []
    cases["paged"] = wna16.FOLDER / "awq-experts", [*ON, "--enable-paged-experts"], []

    int4 = ["--torchao-config", "int4wo-64", "--calibration", "none"]
    modelopt = fp8.save(models.llama(), new(), fp8.STATIC, kv_cache=True)
    cases["ModelOpt"] = modelopt, int4, []
    cases["ModelOpt's values"] = models.save(fp8.load(modelopt), new()), int4, []
    return new_host.load(cases)


def test_updates(loaded):
    *refused, taken = loaded["updates"]["updates"]
    causes = ("is not the served model's", "up_proj.scales holds NaN", "change the act-order")
    for update, cause in zip(refused, causes, strict=True):
        assert cause in update["answer"][1]
        torch.testing.assert_close(update["weights"], loaded["updates"]["weights"], rtol=0, atol=0)
    torch.testing.assert_close(taken["weights"], loaded["doubled"]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["dummy", "pickled"])
def test_other_load_formats(loaded, case):
    report = loaded[case]["report"]["wna16"]
    assert (report["layers"], report["expert_layers"]) == (3, 1)


def test_a_weight_that_sglang_would_cut_to_size(loaded):
    assert re.search(r"mlp.\w+.weight has the shape .* too large", loaded["too large"]["error"])


def test_mixtral_keeps_its_fused_experts(loaded):
    """For a quantized one, SGLang has a class that runs every expert on every token."""
    assert loaded["Mixtral"]["report"]["wna16"]["expert_layers"] == 2


def test_kv_scales_reach_attention(loaded):
    assert {own[1:] for own in loaded["KV scales"]["kv_scales"].values()} == {(0.25, 0.25)}
    assert loaded["ModelOpt"]["report"]["torchao"]["kv_scales"] == 4


@pytest.mark.parametrize(
    ("case", "cause"),
    [("one expert in 16 bits", "have 16-bit ones among"), ("paged", "cannot run with --enable")],
)
def test_quantized_experts_are_never_decoded_in_silence(loaded, case, cause):
    assert re.search(f"experts of layer 0 {cause}", loaded[case]["error"])


def test_modelopt_as_the_source(loaded):
    ours, right = loaded["ModelOpt"], loaded["ModelOpt's values"]["weights"]
    assert list(ours["report"]) == ["torchao"]
    for weights in (ours["weights"], ours["requantized"]):
        torch.testing.assert_close({n: weights[n] for n in right}, right, rtol=0, atol=0)
