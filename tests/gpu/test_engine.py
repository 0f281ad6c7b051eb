"""Trained weights in the real engine on a GPU."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support import calibrated, models, packages, reference
from tests.support.engines import GPU, request

pytestmark = pytest.mark.gpu

NO_GRAPHS = {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
BATCHES = [models.prompts(50), models.prompts(*range(40, 52)), models.prompts(700, 611)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return models.save(models.trained_llama("cuda"), tmp_path_factory.mktemp("trained"))


def check(host, folder, scheme, dtype, settings, variables=None):
    keywords = GPU | {"model_path": folder, "torchao_config": scheme, "dtype": dtype} | settings
    calls = [["generate", request(batch, new_tokens=24)] for batch in BATCHES]
    results, outcome = host.script(
        {"engine": keywords, "calls": calls}, dry=False, variables=variables
    )
    assert outcome.code == 0
    report = results[0]["info"]["accel_plugins"]["gemlite"]
    assert (report["backend"], report["layers"]) == ("triton", 8)
    assert (report["fused_norms"], report["fused_activations"]) == (4, 2)

    answers = [answer for batch in results[0]["answers"] for answer in batch]
    place = {"dtype": getattr(torch, dtype), "device": "cuda"}
    quantized = calibrated.load(folder, outcome.statistics, scheme, **place)
    rounded = reference.logprobs(quantized, answers)
    exact = reference.logprobs(quantized.float(), answers)
    unquantized = reference.logprobs(reference.load(folder, **place).float(), answers)
    ours = reference.engine_logprobs(answers)
    error, rounding, quantizing = ((s - exact).abs() for s in (ours, rounded, unquantized))
    print(
        f"MEAN ERROR {host.version} {scheme} {dtype} {settings}: engine {error.mean():.5f}, "
        f"transformers {rounding.mean():.5f}, unquantized {quantizing.mean():.5f}"
    )
    # The yardstick is what 16-bit arithmetic costs transformers on the same weights.
    assert error.mean() < 2 * rounding.mean() < quantizing.mean()
    assert error.max() < 4 * rounding.max()
    return report, outcome.log


def test_with_cuda_graphs_then_a_warm_restart_without_them(old_host, trained, tmp_path):
    cache = {"SGLANG_ACCEL_CACHE_DIR": str(tmp_path)}
    cold, _ = check(
        old_host, trained, "gemlite-32-4-64", "float16", {}, cache | {"SGLANG_ACCEL_TUNE": "1"}
    )
    warm, _ = check(old_host, trained, "gemlite-32-4-64", "float16", NO_GRAPHS, cache)
    assert (cold["tuned"], warm["tuned"]) == (4, 0)
    assert (cold["calibration"], warm["calibration"]) == ("measured", "cached")
    assert warm["kernels"] == cold["kernels"]


def test_bfloat16_in_byte_words(new_host, trained):
    check(new_host, trained, "gemlite-8-4-64", "bfloat16", {})


def test_with_torch_compile(new_host, trained):
    settings = {"enable_torch_compile": True, "torch_compile_max_bs": 16}
    _, log = check(
        new_host, trained, "gemlite-32-4-64", "float16", settings, {"TORCH_LOGS": "graph_code"}
    )
    assert "torch.ops.sglang_accel.wna16_gemm" in log


def test_nothing_is_fused_that_lora_reads(old_host, trained, tmp_path):
    tensors, changes = {}, {}
    targets = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]
    for name, module in reference.load(trained).named_modules():
        if name.endswith(tuple(targets)):
            b, a = (
                0.03 * torch.randn(size, 16, device="cuda").half() for size in module.weight.shape
            )
            changes[name] = b.float() @ a.float().T
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.T.contiguous()
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    keywords = {"model_path": trained, "torchao_config": "gemlite-4-64", "dtype": "float16"}
    lora = {"lora_paths": [f"own={tmp_path}"], "lora_backend": "triton"}
    calls = [["generate", request(BATCHES[0]) | {"lora_path": ["own"]}]]
    step = {"engine": GPU | NO_GRAPHS | keywords | lora, "calls": calls}
    [result], outcome = old_host.script(step, dry=False)
    place = {"dtype": torch.float16, "device": "cuda"}
    model, without = (
        calibrated.load(trained, outcome.statistics, **place).float() for _ in range(2)
    )
    for name, change in changes.items():
        model.get_submodule(name).weight += change
    report, [answers] = result["info"]["accel_plugins"]["gemlite"], result["answers"]
    assert (report["layers"], report["fused_norms"], report["fused_activations"]) == (8, 0, 0)
    ours, exact = reference.engine_logprobs(answers), reference.logprobs(model, answers)
    assert (ours - exact).abs().mean() < 0.1 * (
        reference.logprobs(without, answers) - exact
    ).abs().mean()


def test_scratch_memory_stays_out_of_the_kv_cache(old_host, trained, tmp_path):
    total = torch.cuda.get_device_properties(0).total_memory
    greedy = f"{packages.SCALER}\nScaled.scratch_bytes = {total // 16}"
    host = old_host.with_path(packages.add_plugin(tmp_path, "scaler", greedy))
    memory = {"max_total_tokens": None, "mem_fraction_static": 0.25}
    keywords = GPU | NO_GRAPHS | memory | {"model_path": trained, "plugin": "scaler"}
    [result], _ = host.script({"engine": keywords}, dry=False)
    # Two layers, keys and values, two heads of 128, two bytes.
    kv_cache = result["info"]["max_total_num_tokens"] * 2 * 2 * 2 * 128 * 2
    # Twice the scratch takes half of the host's quarter. Without it, this would be near 0.25.
    print(f"KV CACHE {kv_cache / total:.3f} of the GPU")
    assert kv_cache / total < 0.18
