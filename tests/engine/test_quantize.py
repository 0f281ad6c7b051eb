"""`sglang-accel quantize` with the real ModelOpt, and its result in the real engine."""

import copy
import json
import math
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from sglang_accel_plugins import cli
from sglang_accel_plugins.cli.compare.accuracy import SCORING_TEXT
from sglang_accel_plugins.quant.algorithms.text_samples import help_topics, read, tokenize
from tests.support import architectures, fp8, models, reference
from tests.support.engines import CPU, request


def quantize(*arguments):
    return cli.main(["quantize", *map(str, arguments), "--device", "cpu", "--dtype", "float32"])


@torch.no_grad()
def simulated(folder, algorithm, samples):
    """ModelOpt's own model, with its fake quantizers."""
    import modelopt.torch.quantization as mtq

    def run(model):
        for sample in samples:
            model(torch.tensor([sample]))

    return mtq.quantize(
        reference.load(folder), copy.deepcopy(getattr(mtq, fp8.RECIPES[algorithm])), run
    )


def layout(folder):
    return {name: (t.shape, t.dtype) for name, t in fp8.read_tensors(folder).items()}


@pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)
def test_each_variant_is_modelopts(algorithm, tmp_path, capsys):
    model = models.llama(hidden_size=256, intermediate_size=320, initializer_range=0.05)
    source, out = models.save(model, tmp_path / "source"), tmp_path / "new" / "out"
    text = tmp_path / "text.txt"
    text.write_text("The first paragraph.\n\nA second, and longer, one.\n")
    flags = ("--algorithm", algorithm.lower(), "--kv-cache", "--calibration", text)
    assert quantize(source, out, *flags) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith(f"Wrote {out}.")
    assert "Calibrating: 100%" in printed.err

    assert cli.main(["inspect", str(out), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["algorithm"], facts["kv_cache"]) == (algorithm, "FP8")
    assert (facts["served_by"], facts["disagreements"]) == ("modelopt-fp8", [])

    # The checkpoints and the reference of the other tests are held to ModelOpt's here.
    assert layout(out) == layout(fp8.save(model, tmp_path / "own", algorithm, kv_cache=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    samples = [tokenizer.encode(part) for part in text.read_text().strip().split("\n\n")]
    ids = torch.tensor(models.prompts(*[4] * 32))
    with torch.no_grad():
        theirs = simulated(source, algorithm, samples)(ids).logits
    fp8.assert_matches(fp8.load(out)(ids).logits, theirs)


def test_out_is_replaced_only_when_asked_and_only_by_a_whole_one(llama, tmp_path, capsys):
    out, few = tmp_path / "made" / "out", ("--samples", 2, "--max-length", 16)
    assert quantize(llama, out, *few) == 0
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    assert quantize(llama, out, *few) == 1
    assert "replace it with --force" in capsys.readouterr().err

    damaged = shutil.copytree(llama, tmp_path / "damaged")
    fp8.change_tensors(damaged, {"model.layers.1.mlp.up_proj.weight": None})
    assert quantize(damaged, out, *few, "--force") == 1
    assert "has no model.layers.1.mlp.up_proj.weight" in capsys.readouterr().err
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before

    (out / "README.md").write_text("Mine.")
    assert quantize(llama, out, *few, "--force", "--algorithm", fp8.PER_TOKEN) == 0
    assert (out / "README.md").read_text() == "Mine."
    assert {file.stat().st_mode for file in out.iterdir()} == {(out / "README.md").stat().st_mode}
    assert fp8.PER_TOKEN in (out / "hf_quant_config.json").read_text()
    assert list(out.parent.iterdir()) == [out]


def test_a_file_that_cannot_be_written_is_one_line(llama, tmp_path, capsys):
    """Past the limit on a file's size, a write fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        code = quantize(llama, tmp_path / "out", "--samples", 1, "--max-length", 16)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    last = capsys.readouterr().err.splitlines()[-1]
    assert (code, last.startswith("error: Cannot write"), os.listdir(tmp_path)) == (1, True, [])
    assert "File too large" in last


def test_experts_in_the_variants_that_only_the_plugin_serves(old_host, tmp_path):
    cases, sizes = {}, {"num_experts": 4, "moe_intermediate_size": 256}
    for name, algorithm, changes in (
        ("Qwen3MoeForCausalLM", fp8.PER_TOKEN, sizes),
        ("Qwen3MoeForCausalLM", fp8.BLOCKS, sizes),
        ("MixtralForCausalLM", fp8.BLOCKS, {}),
        ("Llama4ForConditionalGeneration", fp8.BLOCKS, {}),
    ):
        source, out = (
            architectures.save(name, tmp_path / name, **changes),
            tmp_path / f"{name}-{algorithm}",
        )
        assert quantize(source, out, "--algorithm", algorithm, "--max-length", 8) == 0
        flags = ["--enable-multimodal"] * ("Conditional" in name)
        cases |= {(name, None): (source, flags, []), (name, algorithm): (out, flags, [])}
    loaded = old_host.load(cases)
    for name, algorithm in (case for case in cases if case[1]):
        result = loaded[name, algorithm]
        assert "error" not in result, (name, result)
        assert result["report"]["modelopt-fp8"]["expert_layers"] == 2
        for own, right in loaded[name, None]["weights"].items():
            errors = (result["weights"][own] - right).norm(dim=-1)
            assert (errors <= 0.04 * right.norm(dim=-1)).all(), (name, own)  # Rounding costs 0.03.


def test_what_it_says_to_serve_loads_as_the_same_architecture(new_host, tmp_path, capsys):
    cases = {}
    for name in (
        "Qwen3_5ForConditionalGeneration",
        "Gemma4ForConditionalGeneration",
        "Qwen3MoeForCausalLM",
    ):
        source, out = architectures.save(name, tmp_path / name), tmp_path / f"{name}-fp8"
        Path(source, "preprocessor_config.json").write_text("{}")
        assert quantize(source, out, "--kv-cache", "--samples", 2, "--max-length", 32) == 0
        assert "Serve it with" in capsys.readouterr().out
        assert json.loads((out / "config.json").read_text())["architectures"] == [name]
        assert (out / "preprocessor_config.json").exists()
        assert fp8.read_tensors(out).keys() > fp8.read_tensors(source).keys()
        save_file({"model.norm.weight": torch.ones(1)}, out / "adapter_model.safetensors")
        cases[name] = out, ["--enable-multimodal"] * ("Conditional" in name), []
    for result in new_host.load(cases).values():
        assert result.get("held"), result


@pytest.fixture(scope="module")
def smollm2(old_host, tmp_path_factory):
    source = models.smollm2()
    out = tmp_path_factory.mktemp("smollm2") / "fp8"
    assert quantize(source, out, "--samples", 8, "--max-length", 256) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (
        tokenizer.chat_template == transformers.AutoTokenizer.from_pretrained(source).chat_template
    )

    long = tokenize(read(SCORING_TEXT, 8, 256), tokenizer, 8, 256)
    pairs = [[token, token] for token in sorted({t for text in long for t in text})[::4]]
    calls = [
        ["generate", request(pairs, 0)],
        ["generate", request(long, 1) | {"return_hidden_states": True}],
    ]
    settings = {"max_total_tokens": 4096, "disable_radix_cache": True}
    engine = CPU | settings | {"model_path": str(out), "enable_return_hidden_states": True}
    [result], _ = old_host.script({"engine": engine | {"quantization": "modelopt"}, "calls": calls})
    report = result["info"]["accel_plugins"]["modelopt-fp8"]
    assert (report["layers"], report["fused_norms"], report["fused_activations"]) == (120, 60, 30)
    return source, out, tokenize(help_topics(chat=True), tokenizer, 8, 256), *result["answers"]


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_agrees_with_modelopts_simulation(smollm2):
    source, out, samples, pairs, long = smollm2
    model, exported = simulated(source, fp8.STATIC, samples), fp8.load(out)
    # One bf16 weight in 700 lies midway between two FP8 numbers, and ModelOpt's export takes the
    # other one than its simulation. Apart from such ties, the weights have to be the same.
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            stored, weight = exported.get_submodule(name).weight, layer.weight
            distances = [(w - weight).abs() for w in (stored, layer.weight_quantizer(weight))]
            torch.testing.assert_close(*distances, atol=1e-6 * float(weight.abs().max()), rtol=0)
            weight.copy_(stored)

    def errors(answers, model):
        scored = [answer["meta_info"]["input_token_logprobs"] for answer in answers]
        ids = torch.tensor([[token for _, token, *_ in tokens] for tokens in scored])
        ours = torch.tensor([[score for score, *_ in tokens[1:]] for tokens in scored])
        return ours - model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    # Once fp32 noise has tipped one input over to the next FP8 number, thirty layers make many
    # more of it. Until then scores are equal, and one token alone seldom gets that far.
    equal = (errors(pairs, model).abs() < 1e-3).float().mean()
    apart, unquantized = errors(long, model), errors(long, reference.load(source))
    print("EQUAL", equal, "APART", apart.mean(), apart.abs().mean(), unquantized.abs().mean())
    assert equal > 0.5
    assert apart.abs().mean() < unquantized.abs().mean()
    assert abs(apart.mean()) < math.log(1.02)  # The perplexities.


def round_again(folder, target):
    """What stock SGLang does to the shards of a fused layer."""
    tensors, changes = fp8.read_tensors(folder), {}
    for shards in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        for first in (name for name in tensors if name.endswith(f"{shards[0]}.weight")):
            names = [first.replace(shards[0], shard) for shard in shards]
            largest = max(tensors[f"{name}_scale"] for name in names)
            for name in names:
                values = tensors[name].half() * tensors[f"{name}_scale"]
                changes |= {name: fp8.to_fp8(values, largest), f"{name}_scale": largest.clone()}
    fp8.change_tensors(shutil.copytree(folder, target), changes)
    return target


@pytest.mark.slow
def test_smollm2_is_nearer_to_16_bits_than_with_a_second_rounding(smollm2, tmp_path):
    source, out, _, _, answers = smollm2
    original, stock = reference.load(source), fp8.load(round_again(out, tmp_path / "again"))
    divergence = {"ours": 0, "stock": 0}
    for answer in answers:
        ids = torch.tensor(
            [[token for _, token, *_ in answer["meta_info"]["input_token_logprobs"]]]
        )
        ours = original.lm_head(torch.tensor(answer["meta_info"]["hidden_states"][0]))
        right = original(ids).logits[0].log_softmax(-1)
        for name, logits in (("ours", ours), ("stock", stock(ids).logits[0])):
            each = (right.exp() * (right - logits.log_softmax(-1))).sum(-1)
            divergence[name] += float(each.mean()) / len(answers)
    print("KL", divergence)
    assert divergence["ours"] < 0.9 * divergence["stock"]
