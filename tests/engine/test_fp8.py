"""ModelOpt's FP8 checkpoints in the real engine, with tiny models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import fp8, models, reference
from tests.support.engines import CPU, from_disk, request, scratch, without_bytes

GENERATE = ["generate", request(models.prompts(*range(1, 25)), new_tokens=2)]
NO_MODELOPT = "raise ImportError('serving must not need ModelOpt')"


def uneven(model):
    """Give every shard, and every block in it, another scale."""
    generator = torch.Generator().manual_seed(0)
    for module in model.requires_grad_(False).modules():
        if isinstance(module, torch.nn.Linear):
            for block in (b for rows in module.weight.split(128) for b in rows.split(128, 1)):
                block *= 0.4 + torch.rand((), generator=generator)
    return model


def engine(folder, **settings):
    return CPU | {"model_path": folder, "log_level": "info"} | settings


def check(result, folder, ranks=1, answer=0):
    answers = result["answers"][answer]
    expected = reference.logprobs(fp8.load(folder, ranks), answers)
    fp8.assert_matches(reference.engine_logprobs(answers), expected)
    return without_bytes(result["info"]["accel_plugins"]["modelopt-fp8"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    # The head is quantized. Of the exclusions, one names a single shard, one is a glob, and one
    # has a prefix that the host knows nothing of.
    keep = ("1.self_attn.q_proj", "1.self_attn.o_proj", "2.mlp.gate_proj", "2.mlp.up_proj")
    names = ["model.layers.1.self_attn.q_proj", "*.1.self_attn.o_*", "text.layers.2.mlp.[gu]*"]
    llama = uneven(models.llama(num_hidden_layers=3, vocab_size=300))
    static = fp8.save(llama, new("static"), fp8.STATIC, keep, exclude_modules=names)

    # Biases, and a head that is the embedding.
    changes = {"tie_word_embeddings": True}
    qwen = uneven(models.build(transformers.Qwen2Config(**models.SMALL | changes)))
    per_token = fp8.save(qwen, new("per-token"), fp8.PER_TOKEN, exclude_modules=[])

    # Halves of 192 and 160 cut through the blocks of 128.
    sizes = {"hidden_size": 384, "intermediate_size": 320, "initializer_range": 0.05}
    blocks = fp8.save(uneven(models.llama(**sizes)), new("blocks"), fp8.BLOCKS, keep=())
    as_typed = '{\r\n"quantization": {"quant_algo": "fp8_pb_wo"}\r\n}'
    Path(blocks, "hf_quant_config.json").write_text(as_typed, encoding="utf-8-sig")
    return static, per_token, blocks


@pytest.fixture(scope="module")
def at_tp_2(host, folders, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "modelopt.py").write_text(NO_MODELOPT)
    # The first goes by an id on the Hub, whose download is already in the cache.
    cached, commit = scratch() / f"models--maker--FP8-{host.version}", "0" * 40
    shutil.copytree(folders[0], cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    by_id = {"model_path": f"maker/FP8-{host.version}", "quantization": "modelopt"}
    ways = [by_id, {"plugin": "modelopt-fp8"}, {}]
    steps = [
        {"engine": engine(folder, tp_size=2, **way), "calls": [GENERATE]}
        for folder, way in zip(folders, ways, strict=True)
    ]
    results, outcome = host.with_path(site).script(*steps)
    assert outcome.code == 0
    return results


def test_static_scales_with_exclusions_and_a_quantized_head(at_tp_2, folders):
    assert check(at_tp_2[0], folders[0], ranks=2) == {
        "backend": "reference",
        "algorithm": "FP8",
        "layers": 11,
        "fused_norms": 4,
        "fused_activations": 2,
        "left_alone": {"16-bit in the checkpoint": 2},
        "notes": {"some shards in 16 bits": 1},
        "kv_cache": "float32",
        "kv_scales": 0,
        "ranks": 2,
    }


def test_per_channel_per_token(at_tp_2, folders):
    report = check(at_tp_2[1], folders[1], ranks=2)
    assert (report["algorithm"], report["layers"]) == (fp8.PER_TOKEN, 8)


def test_blocks_named_in_lower_case(at_tp_2, folders):
    answers = at_tp_2[2]["answers"][0]
    reference.assert_matches(answers, fp8.load(folders[2]))  # No input is rounded here.
    report = at_tp_2[2]["info"]["accel_plugins"]["modelopt-fp8"]
    assert (report["algorithm"], report["layers"]) == (fp8.BLOCKS, 9)


@pytest.fixture(scope="module")
def fused_on_disk(host, tmp_path_factory):
    config = transformers.Phi3Config(**models.SMALL, pad_token_id=None)
    first, second = (
        fp8.save(uneven(models.build(config, seed)), tmp_path_factory.mktemp("phi"), fp8.STATIC)
        for seed in (0, 1)
    )
    calls = [GENERATE, from_disk(second), GENERATE]
    [result], _ = host.script({"engine": engine(first), "calls": calls})
    return result, first, second


def test_one_scale_for_shards_that_are_fused_on_disk(fused_on_disk):
    result, first, _ = fused_on_disk
    assert fp8.read_tensors(first)["model.layers.0.self_attn.qkv_proj.input_scale"].shape == ()
    assert check(result, first)["fused_norms"] == 4


def test_weights_and_scales_are_updated(fused_on_disk):
    result, _, second = fused_on_disk
    assert result["answers"][1][0]
    check(result, second, answer=2)


def test_kv_scales_stay_out_of_a_cache_that_is_not_fp8(old_host, tmp_path):
    model = models.build(transformers.Qwen3Config(**models.SMALL, head_dim=32))
    folder = Path(fp8.save(model, tmp_path / "model", fp8.STATIC, kv_cache=True))
    # Described only in config.json, and the KV cache by a string.
    (folder / "hf_quant_config.json").unlink()
    block = {"quant_algo": "FP8", "kv_cache_scheme": "FP8", "ignore": ["lm_head"]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": block}
    (folder / "config.json").write_text(json.dumps(config))

    [result], _ = old_host.script({"engine": engine(str(folder)), "calls": [GENERATE]})
    report = check(result, str(folder))  # A dry run has no FP8 cache. tests/gpu has one.
    assert (report["kv_cache"], report["kv_scales"]) == ("float32", 0)
    assert (report["fused_norms"], report["fused_activations"]) == (4, 2)


def test_missing_scale_stops_the_engine(new_host, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    fp8.change_tensors(folder, {"model.layers.2.self_attn.k_proj.input_scale": None})
    results, outcome = new_host.script({"engine": engine(str(folder))})
    assert results is None
    assert "has no model.layers.2.self_attn.k_proj.input_scale" in outcome.log
