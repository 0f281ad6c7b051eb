"""FP8 checkpoints of trained weights in the real engine on a GPU."""

import copy
import functools

import pytest
import torch
import transformers

from tests.support import fp8, models, reference
from tests.support.engines import GPU, request

pytestmark = pytest.mark.gpu
every_variant = pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)

BATCHES = [models.prompts(50), models.prompts(*range(40, 52)), models.prompts(700, 611)]


@pytest.fixture(scope="module")
def trained():
    return models.trained_llama("cuda").requires_grad_(False)


def serve(host, folder, dtype, variables=None, **settings):
    calls = [["generate", request(batch, new_tokens=24)] for batch in BATCHES]
    step = {"engine": GPU | {"model_path": str(folder), "dtype": dtype} | settings, "calls": calls}
    results, outcome = host.script(step, dry=False, variables=variables)
    assert outcome.code == 0
    answers = [answer for batch in results[0]["answers"] for answer in batch]
    return answers, results[0]["info"]["accel_plugins"].get("modelopt-fp8"), outcome.log


def distances(answers, exact, **others):
    """Mean distance from `exact` of the engine's scores, and of each other model's."""
    scores = {name: reference.logprobs(model, answers) for name, model in others.items()}
    scores["engine"], right = reference.engine_logprobs(answers), reference.logprobs(exact, answers)
    means = {name: float((score - right).abs().mean()) for name, score in scores.items()}
    print("MEAN ERRORS", means)
    return means


def check(host, model, folder, algorithm, variables=None, **settings):
    fp8.save(model, folder, algorithm, keep=())
    answers, report, log = serve(host, folder, "float16", variables, **settings)
    assert (report["backend"], report["layers"]) == ("triton", 9)
    assert report["fused_norms"] == (4 if algorithm == fp8.STATIC else 0)
    rounded = fp8.load(folder, dtype=torch.float16, device="cuda")
    errors = distances(answers, fp8.load(folder, device="cuda"), rounded=rounded, original=model)
    # The yardstick is what 16-bit arithmetic costs transformers on the same checkpoint.
    assert errors["engine"] < min(2 * errors["rounded"], errors["original"])
    return log


@every_variant
def test_with_cuda_graphs(old_host, trained, tmp_path, algorithm):
    check(old_host, trained, tmp_path, algorithm)


@every_variant
def test_with_torch_compile(new_host, trained, tmp_path, algorithm):
    settings = {"enable_torch_compile": True, "torch_compile_max_bs": 16}
    log = check(new_host, trained, tmp_path, algorithm, {"TORCH_LOGS": "graph_code"}, **settings)
    assert "torch.ops.sglang_accel.w8a8_gemm" in log
    assert ("torch.ops.sglang_accel.rms_norm" in log) == (algorithm == fp8.STATIC)


def with_tiny_values(model):
    """The same function, with values that are all zero in FP8 unless their scale is applied."""
    model = copy.deepcopy(model).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight /= 2**14
        layer.self_attn.o_proj.weight *= 2**14
    return model


def with_fp8_cache(model, tensors):
    def through_fp8(scale, module, inputs, output):
        return (fp8.to_fp8(output, scale).float() * scale).to(output.dtype)

    for name, scale in tensors.items():
        if name.endswith((".k_scale", ".v_scale")):
            hook = functools.partial(through_fp8, float(scale))
            model.get_submodule(name.rpartition(".")[0]).register_forward_hook(hook)
    return model


@pytest.mark.parametrize(
    ("algorithm", "family", "cache"),
    [
        (fp8.STATIC, transformers.Qwen3Config, "auto"),
        (fp8.STATIC, transformers.LlamaConfig, "auto"),  # Has q, k and v multiplied one by one.
        (fp8.PER_TOKEN, transformers.LlamaConfig, "auto"),
        (fp8.BLOCKS, transformers.LlamaConfig, "auto"),
        (fp8.STATIC, transformers.LlamaConfig, "bfloat16"),
    ],
)
def test_kv_cache_scales(old_host, tmp_path, algorithm, family, cache):
    model = with_tiny_values(models.trained_llama("cuda", family))
    fp8.save(model, tmp_path, algorithm, kv_cache=True)
    answers, report, _ = serve(old_host, tmp_path, "bfloat16", kv_cache_dtype=cache)
    expected = ("float8_e4m3fn", 4) if cache == "auto" else ("bfloat16", 0)
    assert (report["kv_cache"], report["kv_scales"]) == expected

    tensors, place = fp8.read_tensors(tmp_path), {"dtype": torch.bfloat16, "device": "cuda"}
    rounded = with_fp8_cache(fp8.load(tmp_path, **place), tensors if cache == "auto" else {})
    unscaled = with_fp8_cache(fp8.load(tmp_path, **place), dict.fromkeys(tensors, 1))
    exact = fp8.load(tmp_path, device="cuda")
    errors = distances(answers, exact, rounded=rounded, unscaled=unscaled)
    assert errors["engine"] < 2 * errors["rounded"] < errors["unscaled"] / 2


def test_quantized_on_the_gpu_and_served_by_stock(old_host, trained, tmp_path):
    pytest.importorskip("modelopt")
    source = models.save(copy.deepcopy(trained).bfloat16(), tmp_path / "source")
    outcome = old_host.accel("quantize", source, tmp_path / "out", "--device", "cuda")
    assert outcome.code == 0
    answers, report, _ = serve(old_host, tmp_path / "out", "bfloat16", no_plugin="modelopt-fp8")
    assert report is None
    errors = distances(answers, trained, stored=fp8.load(tmp_path / "out", device="cuda"))
    assert errors["engine"] < 2 * errors["stored"] < 0.1


def test_experts_are_left_to_the_host(old_host, tmp_path):
    # Every token uses both experts, so rounding cannot change the routing.
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    sizes = {"head_dim": 128, "initializer_range": 0.05}
    model = models.build(transformers.Qwen3MoeConfig(**models.SMALL | experts | sizes)).cuda()
    for layer in model.requires_grad_(False).model.layers:
        layer.mlp.experts.down_proj *= 10
    fp8.save(model, tmp_path, fp8.STATIC, keep=("lm_head", "mlp.gate"))
    fp8.quantize_experts(tmp_path, fp8.STATIC)

    answers, report, _ = serve(old_host, tmp_path, "bfloat16")
    assert (report["layers"], report["left_alone"]["MoE experts are left to SGLang"]) == (4, 2)
    without = copy.deepcopy(model)
    for layer in without.model.layers:
        layer.mlp.experts.down_proj.zero_()
    errors = distances(answers, model, without_experts=without)
    assert errors["engine"] < errors["without_experts"] / 3
