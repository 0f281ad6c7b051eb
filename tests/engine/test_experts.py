"""MoE experts through the real engine."""

import re
from pathlib import Path

import pytest
import torch
import torchao.quantization as ao

from tests.support import adapters, calibrated, experts, fp8, models, packages, reference, schemes
from tests.support.engines import CPU, from_disk, request

GENERATE = ["generate", request(models.prompts(*range(9, 17)), new_tokens=2)]
PARALLEL = {"TP 1": {}, "TP 2": {"tp_size": 2}, "EP 2": {"tp_size": 2, "ep_size": 2}}
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
FOUR_BITS = ["--torchao-config", "gemlite-4-64", "--calibration", "none"]


def serve(host, folder, calls=(GENERATE,), **settings):
    step = {"engine": CPU | {"model_path": folder} | settings, "calls": calls}
    results, outcome = host.script(step)
    assert results, outcome.log
    [report] = results[0]["info"]["accel_plugins"].values()
    assert report["expert_layers"] == 2
    return results[0]["answers"], report, outcome.statistics


@pytest.mark.parametrize("parallel", PARALLEL)
@pytest.mark.parametrize("name", experts.CONFIGS)
def test_matches_transformers(host, tmp_path, name, parallel):
    """Each model and each kind of parallelism is calibrated once, and else has HQQ's weights."""
    folder, settings = models.save(experts.build(name), tmp_path), PARALLEL[parallel]
    ranks, by_expert = settings.get("tp_size", 1), "ep_size" in settings
    calibrates = list(experts.CONFIGS).index(name) == list(PARALLEL).index(parallel)
    text = {} if calibrates else {"calibration": "none"}
    [answers], report, statistics = serve(host, folder, plugin="gemlite", **settings, **text)
    assert not any("experts" in reason for reason in report["left_alone"])
    if calibrates:
        model = calibrated.load(folder, statistics, by_expert=by_expert)
    else:
        model = reference.load(folder, bits=4, ranks=ranks)
        experts.replace(model, lambda part: reference.hqq(part, 4, 64), ranks, by_expert)
    reference.assert_matches(answers, model)


def test_the_plugin_in_the_guide(new_host, tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "writing-a-plugin.md").read_text()
    source = re.search(r"## Experts\n.*?```python\n(.*?)```", guide, re.S)[1]
    host = new_host.with_path(packages.add_plugin(tmp_path / "site", "plain", source))
    folder = models.save(model := experts.build("GLM-4-MoE"), tmp_path / "model")
    engine = CPU | PARALLEL["EP 2"] | {"model_path": folder, "plugin": "plain"}
    [result], _ = host.script({"engine": engine, "calls": [GENERATE]})
    assert result["info"]["accel_plugins"]["plain"]["layers"] == 2
    reference.assert_matches(result["answers"][0], model)


def save_fp8(seed, folder, algorithm):
    model = experts.build("Qwen3-MoE", seed)
    fp8.save(model, folder, algorithm, keep=("lm_head", "mlp.gate"))
    return fp8.quantize_experts(folder, algorithm)


def test_fp8_blocks_with_updates_on_two_ranks(new_host, tmp_path):
    """Each rank has half of a block. Only the second has the part of the update that is bad."""
    old, new, bad = (save_fp8(seed, tmp_path / str(seed), fp8.BLOCKS) for seed in range(3))
    fp8.change_matching(bad, f"{EXPERT}_scale", lambda scale: -scale)
    calls = [from_disk(bad), GENERATE, from_disk(new), GENERATE]
    (refused, kept, taken, updated), _, _ = serve(new_host, old, calls, tp_size=2)
    assert not refused[0]
    assert f"{EXPERT}_scale holds" in refused[1]
    assert taken[0], taken
    for answers, folder in ((kept, old), (updated, new)):
        reference.assert_matches(answers, fp8.load(folder))


@pytest.fixture(scope="module")
def loaded(old_host, tmp_path_factory):
    new, cases = lambda: tmp_path_factory.mktemp("experts"), {}
    plain = models.save(experts.build("Qwen3-MoE"), new())
    for name, change in {
        "missing": None,
        "NaN": lambda weight: weight * torch.nan,
        "shape": lambda weight: weight[:, :64].contiguous(),
        "short": lambda weight: weight[:-32].contiguous(),
    }.items():
        folder = models.save(experts.build("Qwen3-MoE", seed=1), new())
        cases[name] = fp8.change_matching(folder, EXPERT, change), FOUR_BITS, []
    cases["updates"] = plain, FOUR_BITS, [cases[name][0] for name in cases]
    cases["int8dq"] = plain, ["--torchao-config", "int8dq", "--load-format", "dummy"], []
    lora = [
        "--enable-lora",
        "--max-lora-rank",
        "8",
        "--lora-target-modules",
        "up_proj",
        "down_proj",
    ]
    cases["LoRA"] = plain, [*FOUR_BITS, *lora], []
    for name in ("missing", "NaN"):
        cases[name, "LoRA"] = cases[name][0], [*FOUR_BITS, *lora], []
    for name in ("Qwen3-MoE", "Mixtral"):
        config = ao.FqnToConfig({r"re:.*(_proj|proj\.weight)": schemes.config("fp8wo")})
        cases[name, "stock"] = (
            models.save(experts.build(name), new()),
            ["--plugin", "flashinfer"],
            [],
        )
        cases[name, "3-D"] = schemes.save(experts.build(name), new(), config), [], []
    return old_host.load(cases)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("missing", "no up projection for this rank's expert 3 of model.layers.1.mlp.experts"),
        ("NaN", f"holds NaN .* They come from {EXPERT}"),
        ("shape", f"{EXPERT} .*shape"),
        ("short", f"{EXPERT} .*(size 96|shape .96)"),
    ],
)
def test_a_bad_expert_is_named_at_start_up_and_in_an_update(loaded, case, cause):
    assert re.search(cause, loaded[case]["error"])
    update = loaded["updates"]["updates"][("missing", "NaN", "shape", "short").index(case)]
    assert re.search(cause, update["answer"][1])
    torch.testing.assert_close(update["weights"], loaded["updates"]["weights"], rtol=0, atol=0)


def test_lora_on_experts_keeps_them_with_the_host(loaded):
    report = loaded["LoRA"]["report"]["gemlite"]
    assert report["left_alone"]["MoE experts stay 16-bit with LoRA on them"] == 2
    assert report["layers"] == 4


def test_a_bad_expert_is_named_where_the_host_keeps_them_too(loaded):
    missing = "has no model.layers.1.mlp.experts.w13_weight (expert 3)"
    assert missing in loaded["missing", "LoRA"]["error"]
    assert f"They come from {EXPERT}" in loaded["NaN", "LoRA"]["error"]


def test_an_adapter_for_attention_leaves_them_to_the_plugin(new_host, tmp_path):
    folder = models.save(model := experts.build("Qwen3-MoE"), tmp_path / "model")
    adapt = adapters.save(model, tmp_path / "adapter", targets=("o_proj",))
    host = new_host.with_path(packages.add_host_change(tmp_path / "site", packages.WITHOUT_CUDA))
    lora = {"lora_paths": [f"own={tmp_path}/adapter"], "lora_backend": "torch_native"}
    calls = [["generate", GENERATE[1] | {"lora_path": "own"}]]
    [answers], _, statistics = serve(host, folder, calls, plugin="gemlite", **lora)
    reference.assert_matches(answers, adapt(calibrated.load(folder, statistics)))


def test_rebalancing_keeps_them_with_the_host_and_warns(old_host, tmp_path):
    folder = models.save(experts.build("Qwen3-MoE"), tmp_path / "model")
    host = old_host.with_path(packages.add_host_change(tmp_path / "site", packages.WITHOUT_CUDA))
    engine = {
        "model_path": folder,
        "torchao_config": "int8wo",
        "enable_eplb": True,
        "log_level": "warning",
    }
    [result], outcome = host.script({"engine": CPU | PARALLEL["EP 2"] | engine})
    reason = "MoE experts stay 16-bit with --enable-eplb"
    assert result["info"]["accel_plugins"]["torchao"]["left_alone"][reason] == 2
    assert reason in outcome.log


def test_the_report_says_where_activations_stay_16_bit(loaded):
    assert loaded["int8dq"]["report"]["torchao"]["notes"] == {"16-bit inputs in the experts": 2}


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral"])
def test_torchao_tensors_that_hold_all_experts(loaded, name):
    result = loaded[name, "3-D"]
    assert (
        result["report"]["torchao"]["expert_layers"],
        result["report"]["torchao"]["decoded"],
    ) == (2, 0)
    for own, right in loaded[name, "stock"]["weights"].items():
        errors = (result["weights"][own] - right).norm(dim=-1) / right.norm(dim=-1)
        assert errors.max() < 0.04, own  # FP8's rounding costs 0.03.
