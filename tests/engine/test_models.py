"""Models that are not plain Llamas."""

import transformers

from tests.support import calibrated, models, reference
from tests.support.engines import CPU, request


def check(host, folder, **settings):
    engine = CPU | {"model_path": folder, "plugin": "gemlite"} | settings
    step = {"engine": engine, "calls": [["generate", request(models.prompts(30))]]}
    [result], outcome = host.script(step)
    reference.assert_matches(result["answers"][0], calibrated.load(folder, outcome.statistics))
    return result["info"]["accel_plugins"]["gemlite"]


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
    report = check(old_host, folder, attention_backend="intel_amx")
    assert report["layers"] == 16
