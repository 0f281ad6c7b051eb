"""Each architecture through SGLang's own class: on load in int8, and as ModelOpt exports it.

The right weights are those that stock SGLang loads from the 16-bit source. CI runs `DEPLOYED`,
which take turns on the two versions. SGLANG_ACCEL_TEST_ARCHITECTURES is a pattern that picks from
the package's lists, to run on both: "." for all.
"""

import os
import re
import shutil

import pytest
import torch

from sglang_accel_plugins.core.architectures import NO_FP8, PLAIN_FP8, TESTED
from sglang_accel_plugins.host.seams import TESTED_VERSIONS
from tests.support import architectures, engines, fp8

DEPLOYED = [
    *(f"{name}ForCausalLM" for name in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next")),
    *(f"{name}ForCausalLM" for name in ("Mixtral", "DeepseekV3", "Glm4", "Glm4Moe", "GptOss")),
    *(f"{name}ForCausalLM" for name in ("Granite", "Olmo2", "OPT", "MiniMaxM2", "NemotronH")),
    "MiniCPM3ForCausalLM",  # Its loader works only once.
    "Ministral3ForCausalLM",  # It builds its layers more than once.
    *(f"{name}ForConditionalGeneration" for name in ("Qwen3_5", "Llama4", "Gemma3", "Gemma4")),
]
PICKED = os.environ.get("SGLANG_ACCEL_TEST_ARCHITECTURES")
NAMES = [name for name in sorted(TESTED) if re.search(PICKED, name)] if PICKED else DEPLOYED
TURNS = range(len(TESTED_VERSIONS) if PICKED else 1)
INT8, KV_SCALES, PER_CHANNEL = FORMS = ("int8 on load", "FP8 with KV scales", "FP8 per channel")
# Of a row's length. Rounding costs int8 0.007 and FP8 0.03, or 0.045 where SGLang rounds again.
# Rows and matrices differ in size by up to four times, so a misplaced scale costs far more.
ERRORS = {INT8: 0.015, KV_SCALES: 0.06, PER_CHANNEL: 0.04}
CAUSES = {
    ("DeepseekV3ForCausalLM", PER_CHANNEL): "fused_qkv_a_proj_with_mqa is in FP8_PER_CHANNEL",
    ("Gemma4ForConditionalGeneration", PER_CHANNEL): "per_layer_model_projection is in FP8_PER_",
    ("GptOssForCausalLM", KV_SCALES): "has experts with biases",
    ("GptOssForCausalLM", PER_CHANNEL): "has experts with biases",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for name in NAMES:
        root = tmp_path_factory.mktemp(name)
        source = made[name, INT8] = architectures.save(name, root / "source")
        made[name, KV_SCALES] = architectures.export(source, root / "kv", fp8.STATIC, kv_cache=True)
        made[name, PER_CHANNEL] = architectures.export(
            source, root / "rows", fp8.PER_TOKEN, experts="Afmoe" not in name
        )
        # Another model, and the same with NaN in its last norm. HRM's norms have no weights.
        other = made[name, "other"] = architectures.save(name, root / "other", seed=1)
        tensors = fp8.read_tensors(other)
        norms = [own for own in tensors if re.search(r"^(?!.*vis).*(norm|ln)\w*\.weight", own)]
        last = max(norms, default="lm_head.weight")
        made[name, "bad"] = shutil.copytree(other, root / "bad")
        fp8.change_tensors(made[name, "bad"], {last: tensors[last] * torch.nan})
    return made


@pytest.fixture(scope="module", params=TURNS)
def loaded(request, folders):
    results = {}
    for number, version in enumerate(TESTED_VERSIONS):
        names = NAMES[(number + request.param) % 2 :: 2]
        results |= load(engines.find_host(version), names, folders)
    return results


def load(host, names, folders):
    cases = {}
    for name in names:
        shared = ["--enable-multimodal"] if "Conditional" in name else []
        updates = [folders[name, "bad"], folders[name, "other"], folders[name, INT8]]
        cases[name, "stock"] = folders[name, INT8], shared, []
        int8 = ["--torchao-config", "int8wo", "--quantize-head"]
        cases[name, INT8] = folders[name, INT8], [*shared, *int8], updates
        cases |= {(name, form): (folders[name, form], shared, []) for form in FORMS[1:]}
    return host.load(cases)


def assert_near(weights, right, error):
    for name, expected in right.items():
        if "deepstack_merger_list" in name:  # Qwen3.5 has none, so SGLang's stay uninitialized.
            continue
        own = weights[name][tuple(map(slice, expected.shape))]  # Without our padding.
        assert ((own - expected).norm(dim=-1) <= error * expected.norm(dim=-1)).all(), name


def stored_kv_scales(folder):
    """For each layer's number."""
    tensors, scales = fp8.read_tensors(folder), {}
    for name in filter(lambda name: name.endswith(".k_scale"), tensors):
        pair = tensors[name], tensors[name.replace("k_proj.k_", "v_proj.v_")]
        if number := re.search(r"^(?!.*vision).*?\.(\d+)\.", name):
            scales[int(number[1])] = tuple(map(float, pair))
    return scales


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NAMES)
def test_is_right_or_refused_with_the_cause(loaded, folders, name, form):
    result = loaded[name, form]
    may_fail = (form != INT8 and name in NO_FP8) or (form == PER_CHANNEL and name in PLAIN_FP8)
    if (name, form) in CAUSES or (may_fail and "error" in result):
        assert result["type"] == "AccelError"
        assert CAUSES.get((name, form), "") in result["error"]
        return
    assert "error" not in result, result
    [report] = result["report"].values()
    assert report["layers"] == len(result["held"]) >= 4
    assert_near(result["weights"], loaded[name, "stock"]["weights"], ERRORS[form])
    assert report.get("quantized_head", 0) == (form == INT8), report["left_alone"]
    if form != KV_SCALES:
        stock = loaded[name, "stock"]["weights"]
        experts = {own.removesuffix(".w2_weight") for own in stock if own.endswith(".w2_weight")}
        assert experts <= set(result["held"])
        assert report.get("expert_layers", 0) == len(experts)
    if form == KV_SCALES:
        stored = stored_kv_scales(folders[name, form])
        layers = {n: own for n, own in result["kv_scales_as_loaded"].items() if "attn_mha" not in n}
        assert layers
        for layer, (number, *scales) in layers.items():
            # A Gemma layer that reads an earlier one's cache has that one's number.
            assert tuple(scales) == stored[number]
            # SGLang's backends for latent attention are right only without scales.
            assert result["kv_scales"][layer][1:] == (
                (None, None) if "mqa" in layer else stored[number]
            )


@pytest.mark.parametrize("name", NAMES)
def test_the_checkpoint_can_be_read_again_for_calibration(loaded, name):
    result = loaded[name, INT8]
    torch.testing.assert_close(
        result["requantized"], result["weights"], rtol=0, atol=0, equal_nan=True
    )


# SGLang's MiniCPM3 deletes a layer after loading, and then fails on any update.
@pytest.mark.parametrize("name", [name for name in NAMES if "MiniCPM3" not in name])
def test_a_bad_update_changes_nothing_and_a_whole_one_is_taken(loaded, name):
    before = loaded[name, INT8]["weights"]
    refused, other, back = loaded[name, INT8]["updates"]
    assert "NaN" in refused["answer"][1]
    torch.testing.assert_close(refused["weights"], before, rtol=0, atol=0)
    assert other["answer"][0], other["answer"]
    assert sum(not torch.equal(other["weights"][n], before[n]) for n in before) > len(before) / 2
    torch.testing.assert_close(back["weights"], before, rtol=0, atol=0)
