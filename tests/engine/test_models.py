"""Real weights, and models that are not plain Llamas."""

import math
import sys
from pydoc_data.topics import topics

import pytest
import transformers

from tests.support import models, reference
from tests.support.engines import CPU, request


def score(host, folder, prompts, new_tokens=6, **settings):
    engine = CPU | {"model_path": folder, "plugin": "gemlite"} | settings
    step = {"engine": engine, "calls": [["generate", request(prompts, new_tokens)]]}
    [result], _ = host.script(step)
    return result["answers"][0], result["info"]["accel_plugins"]["gemlite"]


def test_smollm2_has_the_perplexity_of_hqq(old_host):
    folder = models.smollm2()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [topics[key] for key in sorted(topics) if len(topics[key]) > 3000][:8]
    answers, report = score(old_host, folder, [tokenizer.encode(t)[:256] for t in texts], 0)
    assert (report["scheme"], report["layers"]) == ("gemlite-32-4-64", 120)

    def perplexity(logprobs):
        return math.exp(-logprobs.mean())

    ours = perplexity(reference.engine_logprobs(answers))
    print(f"perplexity {ours:.3f}")
    if sys.version_info[:2] == (3, 11):  # The text is part of Python.
        assert ours == pytest.approx(18.33, abs=0.05)  # Plain rounding gives 19.20.
    else:
        hqq = reference.logprobs(reference.load(folder, bits=4), answers)
        assert ours == pytest.approx(perplexity(hqq), abs=0.05)


def test_experts_and_router_stay_16_bit(new_host, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = transformers.Qwen3MoeConfig(**models.SMALL, **experts, head_dim=32)
    folder = models.save(models.build(config), tmp_path)
    answers, report = score(new_host, folder, models.prompts(30))
    reference.assert_matches(answers, reference.load(folder, bits=4))
    assert report["layers"] == 4
    assert report["left_alone"] == {
        "MoE experts stay 16-bit": 2,
        "routers and other unsharded projections stay 16-bit": 2,
        "the embedding and the head stay 16-bit": 2,
    }


def test_layers_that_share_keys_and_values_need_none_of_their_own(old_host, tmp_path):
    sharing = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
    heads = {"head_dim": 128, "global_head_dim": 128, "initializer_range": 0.02}
    types = {"layer_types": ["sliding_attention", "full_attention"] * 2}
    model = models.build(transformers.Gemma4TextConfig(**models.SMALL | sharing | heads | types))
    assert "model.layers.3.self_attn.k_proj.weight" not in model.state_dict()
    # SGLang derives these only for the multimodal checkpoints that Gemma 4 comes in.
    derived = dict.fromkeys(("v_head_dim", "swa_head_dim", "swa_v_head_dim"), 128)
    model.config.update(derived | {"swa_num_key_value_heads": 2})
    folder = models.save(model, tmp_path)

    # For Gemma 4 it refuses torch_native by name, but falls back to it from this one.
    answers, report = score(old_host, folder, models.prompts(30), attention_backend="intel_amx")
    reference.assert_matches(answers, reference.load(folder, bits=4))
    assert report["layers"] == 16
