"""ModelOpt's exports of models that the CPU engine cannot run, or not with FP8 experts."""

import pytest

from tests.support import architectures, fp8, models, reference
from tests.support.engines import GPU, request

pytestmark = pytest.mark.gpu

# SGLang's kernel for latent attention takes only the published sizes.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
CASES = {
    "Glm4MoeForCausalLM": (fp8.STATIC, {}),
    "DeepseekV3ForCausalLM": (fp8.STATIC, LATENT),
    "Qwen3MoeForCausalLM": (fp8.PER_TOKEN, {}),
}


def save(name, folder):
    """Returns the source, ModelOpt's simulation and its export."""
    algorithm, sizes = CASES[name]
    # Every token uses every expert, so rounding cannot change the routing.
    source = architectures.save(name, folder / "source", num_experts_per_tok=4, **sizes)
    fp8.change_matching(source, ".*down_proj", lambda weight: 8 * weight)  # So that MLPs count.
    settings = {"kv_cache": True}
    exported = architectures.export(source, folder / "fp8", algorithm, **settings)
    # The calibration text is short, and torch 2.11 makes NaN of a value too large for the cache.
    fp8.change_matching(exported, ".*[kv]_scale", lambda scale: 4 * scale)
    return source, architectures.simulated(source, algorithm, **settings), exported


@pytest.mark.parametrize("name", CASES)
def test_is_as_near_to_its_source_as_modelopts_simulation(old_host, tmp_path, name):
    source, simulation, folder = save(name, tmp_path)
    # Shared experts that SGLang does not fuse are linear layers, which the plugin takes.
    settings = {"model_path": folder, "dtype": "bfloat16", "disable_shared_experts_fusion": True}
    calls = [["generate", request(models.prompts(*range(40, 48)), new_tokens=16)]]
    results, outcome = old_host.script({"engine": GPU | settings, "calls": calls}, dry=False)
    assert results, outcome.log
    report, [answers] = results[0]["info"]["accel_plugins"]["modelopt-fp8"], results[0]["answers"]
    assert (report["backend"], report["kv_scales"]) == ("triton", 0 if "Deepseek" in name else 4)

    right = reference.logprobs(architectures.load(source), answers)
    error = float((reference.engine_logprobs(answers) - right).abs().mean())
    yardstick = float((reference.logprobs(simulation, answers) - right).abs().mean())
    print("MEAN ERRORS", name, error, yardstick)
    assert error < 1.5 * yardstick
