"""The kernels for experts against their reference, and trained experts in the real engine."""

import dataclasses

import pytest
import torch
import transformers

from sglang_accel_plugins import ExpertActivation, ExpertsLayer, Routed
from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.moe import reference as moe_reference
from sglang_accel_plugins.ops import experts as operator
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.layers import experts_warm_up
from sglang_accel_plugins.quant.layers.experts import Wna16Experts
from tests.engine.test_quantize_int4 import as_saved, write
from tests.support import architectures, calibrated, experts, models, one_gpu, packages, reference
from tests.support.engines import GPU, from_disk, request
from tests.support.every_kernel import forbid_compiling

pytestmark = pytest.mark.gpu

TOKENS = (1, 2, 3, 5, 8, 9, 17, 64, 128, 129, 257, 1000, 8192)
GPT_OSS = {"activation": ExpertActivation("silu", True, 1.702, 1.0), "has_bias": True}
# A scheme, FP8 prefill, and what differs from `new`.
LAYERS = {
    "4 bits": ("gemlite-4-64", False, {}),
    "FP8 prefill": ("int4wo-128", True, {"scale": 2.5}),
    "odd sizes": ("gemlite-4-64", True, {"hidden": 360, "intermediate": 88, "top_k": 3, **GPT_OSS}),
    "fp16, groups of 32": ("gemlite-4-32", True, {"dtype": torch.float16, "intermediate": 96}),
    "one group in a row": ("gemlite-4-None", True, {"weighs_early": True, "top_k": 1}),
    "a few large experts": (
        "gemlite-4-64",
        True,
        {"experts": 4, "all_experts": 4, "top_k": 2, "intermediate": 4096},
    ),
    "many experts": (
        "gemlite-4-64",
        False,
        {"experts": 128, "all_experts": 128, "top_k": 8, "hidden": 1056, "intermediate": 768},
    ),
    "8 bits with SiLU": (
        "int8wo",
        False,
        {"dtype": torch.float16, "intermediate": 352, "top_k": 3},
    ),
    "int8": ("int8wo", False, {"activation": ExpertActivation("relu2", False)}),
    "8 bits in groups": ("gemlite-8-32", False, {"activation": ExpertActivation("gelu")}),
    "FP8 weights": ("fp8wo", False, {"activation": ExpertActivation("gelu_tanh"), "experts": 5}),
}


def new(scheme, fp8_prefill, changes):
    layer = ExpertsLayer("experts", 24, 24, 4, 512, 256, torch.bfloat16, torch.device("cuda", 0))
    own = Wna16Experts(
        dataclasses.replace(layer, **changes), SCHEMES.get(scheme) or parse(scheme), fp8_prefill
    )
    torch.manual_seed(0)
    for expert in range(own.layer.experts):
        for projection in own.layer.projections:
            weight = torch.randn(own.layer.shape(projection), device="cuda", dtype=own.layer.dtype)
            own.load(expert, projection, 0.04 * weight * (0.5 + torch.rand_like(weight[:, :1])))
    return own


def calls(layer, tokens):
    """One for each kind of routing."""
    spread = torch.randint(layer.experts, (tokens, layer.top_k), device="cuda")
    foreign = spread.masked_fill(torch.rand(spread.shape, device="cuda") < 0.5, -1)
    foreign[tokens // 2 :: 3] = -1  # Padded rows.
    x = torch.randn(tokens, layer.hidden, device="cuda", dtype=layer.dtype)
    widths = (2 * layer.intermediate, layer.hidden) if layer.has_bias else ()
    biases = [0.3 * torch.randn(layer.experts, width, device="cuda") for width in widths]
    empty, on_one = spread // 4 * 4, torch.full_like(spread, layer.experts - 1)
    for ids in (spread, empty, on_one, foreign, torch.full_like(spread, -1)):
        yield Routed(x, ids.int(), 0.1 + torch.rand(ids.shape, device="cuda"), *biases)


def assert_right(own, call, out):
    in_fp8 = own.fp8_prefill and len(out) > 128
    x = torch.nn.functional.pad(call.x, (0, own.down.n - own.layer.hidden))
    right = moe_reference.experts(x, call.ids, *own.projections(call, in_fp8)).float()
    errors, sizes = (out - right[:, : own.layer.hidden]).norm(dim=1), right.norm(dim=1)
    assert errors.norm() <= experts_warm_up.TOLERANCES[in_fp8] * sizes.norm(), len(out)
    # Where a slot's largest value moves by one place, FP8 rounds all of it anew, which costs 0.04.
    assert (errors <= (0.08 if in_fp8 else 0.01) * sizes).all(), len(out)


@pytest.mark.parametrize("general", [False, True], ids=["own tiles", "general tiles"])
@pytest.mark.parametrize("name", LAYERS)
def test_kernels_are_right_repeatable_and_compiled_at_start_up(name, general, monkeypatch):
    if LAYERS[name][1] and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    if general:
        monkeypatch.setattr(gpu, "is_hopper", lambda: False)
    experts_warm_up.warm_up("gemlite", [own := new(*LAYERS[name])])
    forbid_compiling(monkeypatch)
    for tokens in TOKENS:
        for call in calls(own.layer, tokens):
            torch.full((1 << 27,), torch.nan, device="cuda")  # Memory that is not written shows.
            assert_right(own, call, out := own.apply(call))
            assert torch.equal(own.apply(call), out)


@pytest.mark.parametrize(
    "name", ["4 bits", "a few large experts", "many experts", "8 bits with SiLU"]
)
def test_one_token_runs_on_the_cluster_gemm(name):
    own = new(*LAYERS[name])
    call = next(calls(own.layer, 1))
    with torch.profiler.profile() as profile:
        own.apply(call)
    names = [event.name for event in profile.events()]
    assert names.count("experts_cluster_gemm") == 2 * gpu.is_hopper()


@pytest.mark.parametrize("tokens", [1, 32, 1024])
def test_a_graph_follows_new_routing(tokens):
    experts_warm_up.warm_up("gemlite", [own := new(*LAYERS["FP8 prefill"])])
    held, *others = calls(own.layer, tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [own.apply(held) for _ in range(8)]
    for call in others:
        held.ids.copy_(call.ids)
        graph.replay()
        assert_right(own, held, outs[0])
        assert all(torch.equal(out, outs[0]) for out in outs)


def test_offsets_beyond_32_bits_are_avoided(monkeypatch):
    own = new(*LAYERS["4 bits"])
    monkeypatch.setattr(operator, "_MAX_ELEMENTS", 100_000)
    call = next(calls(own.layer, 99))
    assert_right(own, call, own.apply(call))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    sizes = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    traits = {"first_k_dense_replace": 0, "routed_scaling_factor": 2.5, "head_dim": 128}
    model = models.trained_llama(
        "cuda", transformers.Glm4MoeConfig, **sizes, **traits, experts_implementation="eager"
    )
    return models.save(model, tmp_path_factory.mktemp("trained"))


BATCHES = [models.prompts(50), models.prompts(*range(40, 52)), models.prompts(700, 611)]
ENGINES = {
    "graphs": {},
    "torch.compile": {"enable_torch_compile": True, "torch_compile_max_bs": 16},
    "expert parallelism": {"tp_size": 2, "ep_size": 2, "disable_custom_all_reduce": True},
}


def generate(host, settings, variables=None, first=()):
    steps = [*first, *(["generate", request(batch, new_tokens=24)] for batch in BATCHES)]
    results, outcome = host.script(
        {"engine": GPU | settings, "calls": steps}, dry=False, variables=variables
    )
    assert results, outcome.log
    [report] = results[0]["info"]["accel_plugins"].values()
    assert (report["backend"], report["expert_layers"]) == ("triton", 2)
    return (
        [each for batch in results[0]["answers"][len(first) :] for each in batch],
        report,
        outcome,
    )


@pytest.mark.parametrize("name", ENGINES)
def test_trained_experts_in_the_engine(new_host, trained, tmp_path, name):
    host, by_expert = new_host, name == "expert parallelism"
    if by_expert:
        host = host.with_path(packages.add_host_change(tmp_path, one_gpu.SHARE_ONE_GPU))
    settings = {"model_path": trained, "dtype": "float16", "plugin": "gemlite", **ENGINES[name]}
    settings["disable_shared_experts_fusion"] = True
    answers, report, outcome = generate(
        host, settings, one_gpu.ENGINE_VARIABLES, [from_disk(trained)]
    )
    assert report["calibration"] == "measured"
    place = {"dtype": torch.float16, "device": "cuda"}
    quantized = calibrated.load(trained, outcome.statistics, by_expert=by_expert, **place)
    rounded = reference.logprobs(quantized, answers)
    exact = reference.logprobs(quantized.float(), answers)
    unquantized = reference.logprobs(reference.load(trained, **place).float(), answers)
    reference.assert_as_near(name, answers, exact, rounded, unquantized)


def test_fused_shared_experts_with_fp8_prefill(old_host, trained):
    """The yardstick is a model whose shared experts have missed the routed scaling factor."""
    settings = {
        "model_path": trained,
        "dtype": "bfloat16",
        "plugin": "gemlite",
        "torchao_prefill": "fp8",
        "calibration": "none",
    }
    answers, report, _ = generate(old_host, settings | {"enforce_shared_experts_fusion": True})
    assert (report["layers"], report["fp8_prefill"]) == (6, 6)
    model = reference.load(trained, bits=4, dtype=torch.bfloat16, device="cuda")
    model = experts.replace(model, lambda part: reference.hqq(part, 4, 64)).float()
    right = reference.logprobs(model, answers)
    for layer in model.model.layers:
        layer.mlp.shared_experts.down_proj.weight /= 2.5
    error, wrong = (
        (s - right).abs().mean()
        for s in (reference.engine_logprobs(answers), reference.logprobs(model, answers))
    )
    print(f"MEAN ERROR fused shared experts: engine {error:.4f}, with a wrong factor {wrong:.4f}")
    assert error < wrong / 3


def test_quantize_on_the_gpu_beats_hqq(trained, tmp_path):
    saved = as_saved(trained, write(trained, tmp_path / "out", "--device", "cuda")).cuda()
    hqq = experts.replace(
        reference.load(trained, bits=4, device="cuda"), lambda part: reference.hqq(part, 4, 64)
    )
    text = torch.tensor(models.prompts(*[256] * 8), device="cuda")
    exact, ours, theirs = (
        model(text).logits for model in (reference.load(trained, device="cuda"), saved, hqq)
    )
    assert (ours - exact).norm() < 0.9 * (theirs - exact).norm()


def test_gpt_oss_in_8_bits(new_host, tmp_path):
    """Every token uses every expert, so rounding cannot change the routing."""
    source = architectures.save(
        "GptOssForCausalLM", tmp_path, num_experts_per_tok=4, head_dim=64, swiglu_limit=7.0
    )
    config = transformers.AutoConfig.from_pretrained(source, dtype=torch.bfloat16)
    config.save_pretrained(source)  # SGLang gives the router the config's type.
    answers, _, _ = generate(
        new_host, {"model_path": source, "dtype": "bfloat16", "torchao_config": "int8wo"}
    )
    right = reference.logprobs(model := architectures.load(source).cuda(), answers)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.zero_()
    error, without = (
        (s - right).abs().mean()
        for s in (reference.engine_logprobs(answers), reference.logprobs(model, answers))
    )
    print(f"MEAN ERROR gpt-oss: engine {error:.4f}, without the experts {without:.4f}")
    assert error < without / 5
