"""With a plugin that holds weights, a model is whole and finite, or it is refused."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import architectures, fp8, models, schemes

INT8 = ["--torchao-config", "int8wo"]
LAYER = "model.layers.1"
DOWN, V_PROJ = f"{LAYER}.mlp.down_proj.weight", f"{LAYER}.self_attn.v_proj"
EXCLUDED = "model.layers.0.mlp.down_proj.weight"
NORM = f"{LAYER}.post_attention_layernorm.weight"


def poisoned(tensor, value=torch.nan):
    """In FP8, NaN is the byte 0x7F."""
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


def all_bits(tensor):
    return torch.full_like(tensor.view(torch.int32), -1).view(tensor.dtype)


infinite = functools.partial(poisoned, value=torch.inf)
# A checkpoint, the tensors whose names start so, what becomes of them, and what the refusal names.
DAMAGES = [
    ("fp8", DOWN + "$", poisoned, f"{DOWN} holds NaN"),
    ("fp8", EXCLUDED, poisoned, f"{EXCLUDED} holds NaN"),
    ("fp8", NORM, poisoned, f"{NORM} holds NaN"),
    ("fp8", f"{DOWN}_scale", None, f"has no {DOWN}_scale"),
    ("fp8", f"{V_PROJ}.input_scale", None, f"has no {V_PROJ}.input_scale"),
    ("fp8", f"{V_PROJ}.v_scale", None, f"but no {V_PROJ}.v_scale"),
    ("fp8", f"{V_PROJ}.v_scale", torch.zeros_like, f"{V_PROJ}.v_scale is 0.0"),
    ("fp8", f"{V_PROJ}.v_scale", lambda t: t.repeat(2), f"{V_PROJ}.v_scale is of shape (2,)"),
    ("fp8", EXCLUDED, None, f"has no {EXCLUDED}"),
    ("fp8", EXCLUDED, lambda t: t.to(fp8.FP8), f"holds {EXCLUDED} as torch.float8_e4m3fn"),
    ("fp8", "lm_head", None, "has no lm_head.weight"),
    ("16-bit", "lm_head", None, "has no lm_head.weight"),
    ("16-bit", f"{V_PROJ}.bias", None, f"has no {V_PROJ}.bias"),
    ("16-bit", r".*\.bias", None, "has no model.layers.0.self_attn.qkv_proj.bias"),
    ("16-bit", f"{V_PROJ}.bias", infinite, f"They come from {V_PROJ}.bias"),
    ("16-bit", f"{V_PROJ}.weight", all_bits, f"They come from {V_PROJ}.weight"),
    ("16-bit", "model.embed_tokens", poisoned, "model.embed_tokens.weight holds NaN"),
    ("16-bit", "model.norm", None, "has no model.norm.weight"),
    ("16-bit", LAYER, None, f"no complete weight for {LAYER}."),
    ("torchao", NORM, None, f"has no {NORM}"),
    ("torchao", f"{LAYER}.mlp.down_proj", None, f"no complete weight for {LAYER}.mlp.down_proj"),
    ("moe", f"{LAYER}.mlp.gate.e_score", None, f"has no {LAYER}.mlp.gate.e_score_correction_bias"),
    ("gemma", ".*layers.1.layer_scalar", None, "has no language_model.layers.1.layer_scalar"),
    ("gemma", ".*patch_embedder.input_proj", None, "has no vision_tower.patch_embedder.input_proj"),
]
LABELS = [f"{kind}: {cause}" for kind, *_, cause in DAMAGES]


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return functools.partial(tmp_path_factory.mktemp, "model")


@pytest.fixture(scope="module")
def pairs(new):
    """For each kind, two different models and the flags."""

    def qwen(seed):
        return architectures.build("Qwen2ForCausalLM", seed, tie_word_embeddings=False)

    keep = ("lm_head", EXCLUDED.removesuffix(".weight"))
    makers = {
        "fp8": lambda seed: fp8.save(qwen(seed), new(), fp8.STATIC, keep, kv_cache=True),
        "16-bit": lambda seed: models.save(qwen(seed), new()),
        "torchao": lambda seed: schemes.save(qwen(seed), new(), schemes.config("int8wo")),
        "moe": lambda seed: architectures.save("DeepseekV3ForCausalLM", new(), seed),
        "gemma": lambda seed: architectures.save("Gemma4ForConditionalGeneration", new(), seed),
    }
    flags = {"fp8": [], "torchao": []}
    return {kind: (make(0), make(1), flags.get(kind, INT8)) for kind, make in makers.items()}


def changed(folder, target, pattern, change):
    folder = shutil.copytree(folder, target, dirs_exist_ok=True)
    return fp8.change_matching(folder, pattern, change)


@pytest.fixture(scope="module")
def damaged(new_host, pairs, new):
    """For each damage, what start-up says, and an engine's state before and after the update."""
    folders = [changed(pairs[kind][1], new(), *damage) for kind, *damage, _ in DAMAGES]
    cases = {n: (folders[n], pairs[kind][2], []) for n, (kind, *_) in enumerate(DAMAGES)}
    for kind, (first, _, flags) in pairs.items():
        cases[kind] = (
            first,
            flags,
            [f for f, d in zip(folders, DAMAGES, strict=True) if d[0] == kind],
        )
    found = new_host.load(cases)
    return [
        (found[n], found[kind], found[kind]["updates"].pop(0))
        for n, (kind, *_) in enumerate(DAMAGES)
    ]


def assert_refused(before, after, cause):
    assert not after["answer"][0]
    assert cause in after["answer"][1]
    torch.testing.assert_close(after["weights"], before["weights"], rtol=0, atol=0)
    assert after["kv_scales"] == before["kv_scales"]


@pytest.mark.parametrize("number", range(len(DAMAGES)), ids=LABELS)
def test_damage_stops_start_up(damaged, number):
    started = damaged[number][0]
    assert started.get("type") == "AccelError"
    assert DAMAGES[number][-1] in started["error"]


@pytest.mark.parametrize("number", range(len(DAMAGES)), ids=LABELS)
def test_damaged_update_leaves_the_weights(damaged, number):
    assert_refused(*damaged[number][1:], DAMAGES[number][-1])


def tensors_file(folder, target, *names, change=lambda tensor: tensor):
    tensors = fp8.read_tensors(folder)
    save_file({name: change(tensors[name]) for name in names}, target)
    return target


def test_updates_that_would_mix_two_models(old_host, pairs, new):
    first, second, _ = pairs["16-bit"]
    compiled = shutil.copytree(second, new(), dirs_exist_ok=True)
    renamed = {f"_orig_mod.{name}": t for name, t in fp8.read_tensors(second).items()}
    save_file(renamed, compiled / "model.safetensors")
    other = functools.partial(architectures.save, "Qwen2ForCausalLM", tie_word_embeddings=False)
    refused = {
        compiled: "no complete weight for model.layers.0",
        other(new(), intermediate_size=512): "and the served model's has",
        other(new(), num_hidden_layers=3): "has no layer for model.layers.2",
        tensors_file(second, new() / "direct", NORM, change=poisoned): f"{NORM} holds NaN",
    }
    part = tensors_file(second, new() / "part", NORM, DOWN)
    first_fp8, second_fp8, _ = pairs["fp8"]
    codes = tensors_file(second_fp8, new() / "codes", DOWN)
    scale = tensors_file(second_fp8, new() / "scale", f"{DOWN}_scale")
    with_scale = tensors_file(second_fp8, new() / "both", DOWN, f"{DOWN}_scale")
    near, far = (
        tensors_file(first_fp8, new() / "kv", f"{V_PROJ}.v_scale", change=factor.mul)
        for factor in torch.tensor([1.5, 3])
    )
    found = old_host.load(
        {
            "16-bit": (first, INT8, [*refused, part]),
            "fp8": (first_fp8, [], [codes, scale, near, far, with_scale]),
            "random fp8": (first_fp8, ["--load-format", "dummy"], [scale, second_fp8]),
            "cast": (changed(first_fp8, new(), DOWN, torch.Tensor.half), [], []),
            "second fp8": (second_fp8, [], []),
            "random": (first, [*INT8, "--load-format", "dummy"], [compiled, first]),
        }
    )

    def differing(state, before):
        return {n for n, w in state["weights"].items() if not torch.equal(w, before["weights"][n])}

    *updates, partial = (plain := found["16-bit"])["updates"]
    for update, cause in zip(updates, refused.values(), strict=True):
        assert_refused(plain, update, cause)
    assert differing(partial, plain) == {NORM, DOWN}  # From tensors, a part is enough.

    alone, scale_alone, near, far, together = found["fp8"]["updates"]
    # CUDA graphs hold the KV cache's scales as numbers, so they never change.
    assert (near["answer"][0], near["kv_scales"]) == (True, found["fp8"]["kv_scales"])
    assert_refused(found["fp8"], far, "where the FP8 cache keeps")
    assert_refused(found["fp8"], alone, f"has no {DOWN}_scale")
    assert_refused(found["fp8"], scale_alone, f"in one call with {DOWN}")
    assert differing(together, found["fp8"]) == {DOWN}
    assert torch.equal(together["weights"][DOWN], found["second fp8"]["weights"][DOWN])

    assert f"has {DOWN}_scale, but that weight is" in found["cast"]["error"]
    scale_alone, whole = found["random fp8"]["updates"]
    assert_refused(found["random fp8"], scale_alone, f"in one call with {DOWN}")
    assert torch.equal(whole["weights"][DOWN], found["second fp8"]["weights"][DOWN])

    nothing, whole = found["random"]["updates"]
    assert_refused(found["random"], nothing, "no complete weight for model.layers.0")
    assert not differing(whole, plain)


def test_what_a_model_does_not_need_causes_no_refusal(new_host, pairs, new):
    ignored = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.2.eh_proj.weight": torch.full((4, 4), torch.nan),  # For speculation.
    }
    with_extras = architectures.save("DeepseekV3ForCausalLM", new(), num_nextn_predict_layers=1)
    fp8.change_tensors(with_extras, ignored)
    tied, other_tied = (
        architectures.save("Qwen3MoeForCausalLM", new(), seed, tie_word_embeddings=True)
        for seed in (0, 1)
    )
    embedding = tensors_file(tied, new() / "part", "model.embed_tokens.weight")
    whisper = architectures.save("WhisperForConditionalGeneration", new())
    headless = changed(pairs["16-bit"][0], new(), "lm_head", None)
    text_only = changed(
        architectures.save("Qwen3_5ForConditionalGeneration", new()), new(), ".*visual", None
    )
    override = '{"language_model_only": true}'
    found = new_host.load(
        {
            "extras": (with_extras, INT8, [pairs["moe"][1], with_extras]),
            "tied": (tied, INT8, [other_tied, embedding]),
            "no bias on keys, and an empty shard": (whisper, INT8, [whisper]),
            "embeddings": (headless, [*INT8, "--is-embedding"], []),
            "text alone": (text_only, [*INT8, "--json-model-override-args", override], []),
            "images": (text_only, INT8, []),
            "transformers": (pairs["16-bit"][0], [*INT8, "--model-impl", "transformers"], []),
        }
    )
    assert override in found.pop("images")["error"]
    assert [result.get("error") for result in found.values()] == [None] * len(found)
    assert [update["answer"][0] for update in found["extras"]["updates"]] == [True, True]
    # Stock SGLang leaves this model's head unwritten.
    states = [found["tied"], *found["tied"]["updates"]]
    for state, source in zip(states, (tied, other_tied, tied), strict=True):
        stored = fp8.read_tensors(source)["model.embed_tokens.weight"]
        assert torch.equal(state["weights"]["lm_head.weight"], stored)


_SMALL = {
    **{
        name: architectures.SIZES[name]
        for name in ("hidden_size", "intermediate_size", "vocab_size")
    },
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048},
    **{"moe_intermediate_size": 128, "q_lora_rank": 64, "dtype": "bfloat16"},
}
DEEPSEEK_V4 = _SMALL | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 1024},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{"head_dim": 512, "sliding_window": 128, "swiglu_limit": 10.0},
    **{"index_head_dim": 128, "index_n_heads": 4, "index_topk": 512},
    **{"scoring_func": "sqrtsoftplus", "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20},
    **{"compress_ratios": [0, 0], "num_hash_layers": 0, "topk_method": "noaux_tc"},
    **{"o_groups": 2, "o_lora_rank": 64, "num_key_value_heads": 1, "qk_rope_head_dim": 64},
}
KIMI_K3 = _SMALL | {
    "architectures": ["KimiK3LinearForCausalLM"],
    "model_type": "kimi_linear",
    **{"num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 1},
    **{"first_k_dense_replace": 1, "routed_expert_hidden_size": 64, "kv_lora_rank": 64},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "mla_use_nope": True},
    "linear_attn_config": {
        **{"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 4},
        **{"short_conv_kernel_size": 4, "use_full_rank_gate": True},
    },
}


def test_weights_that_a_model_reads_itself_are_left_alone_and_counted(host, new):
    read = {
        "layers.0.self_attn.wo_a": (DEEPSEEK_V4, 2),
        "layers.0.self_attn.b_proj layers.0.self_attn.f_b_proj": (KIMI_K3, 8),
    }
    cases = {}
    for names, (config, _) in read.items():
        ((folder := new()) / "config.json").write_text(json.dumps(config))
        cases[names] = folder, [*INT8, "--load-format", "dummy", "--skip-tokenizer-init"], []
    for names, result in host.load(cases).items():
        assert "error" not in result, result
        left = result["report"]["torchao"]["left_alone"]
        assert left["weights that the host reads itself stay 16-bit"] == read[names][1]
        assert result["held"]
        assert not {f"model.{name}" for name in names.split()} & {*result["held"]}
