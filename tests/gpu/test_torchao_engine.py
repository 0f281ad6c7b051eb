"""Trained weights in the real engine on a GPU, beside transformers with torchao."""

import pytest
import torch
import transformers
from torchao import quantization as ao

from sglang_accel_plugins.quant.algorithms import smoothing
from tests.support import calibrated, models, reference, schemes
from tests.support.engines import GPU, request

pytestmark = pytest.mark.gpu

BATCHES = [models.prompts(50), models.prompts(*range(40, 52)), models.prompts(700, 611)]
ONLY_BFLOAT16 = ("int4wo", "fp8dq-per_row")  # In torchao.
COMPILE = {"enable_torch_compile": True, "torch_compile_max_bs": 16}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model = models.trained_llama("cuda", intermediate_size=1536)
    return models.save(model, tmp_path_factory.mktemp("trained"))


def serve(host, folder, dtype, variables=None, **settings):
    keywords = GPU | {"model_path": folder, "dtype": dtype} | settings
    calls = [["generate", request(batch, new_tokens=24)] for batch in BATCHES]
    step = {"engine": keywords, "calls": calls}
    results, outcome = host.script(step, dry=False, variables=variables)
    assert outcome.code == 0
    report = results[0]["info"]["accel_plugins"]["torchao"]
    assert (report["backend"], report["layers"]) == ("triton", 8)
    return [answer for batch in results[0]["answers"] for answer in batch], report, outcome


def check(label, answers, load, trained):
    """`load(gemm)` gives the quantized model, where `gemm` turns a torchao weight into a layer."""
    exact, weights_only = (
        # transformers' own `float` refuses a model that it has loaded quantized.
        reference.logprobs(torch.nn.Module.float(load(gemm)), answers)
        for gemm in (schemes.emulated, lambda weight: schemes.in_fp32(schemes.values(weight)))
    )
    theirs = reference.logprobs(load(schemes.own), answers)
    unquantized = reference.logprobs(reference.load(trained, device="cuda"), answers)
    reference.assert_as_near(label, answers, exact, theirs, unquantized, weights_only)


def check_on_load(host, trained, scheme, variables=None, **settings):
    dtype = "bfloat16" if scheme.startswith(ONLY_BFLOAT16) else "float16"
    settings |= {"torchao_config": scheme, "calibration": None if scheme == "int8dq" else "none"}
    answers, report, outcome = serve(host, trained, dtype, variables, **settings)
    assert (report["scheme"], report["notes"]) == (scheme, {})
    assert report["kernel"] in outcome.log

    def load(gemm):
        model = reference.load(trained, dtype=getattr(torch, dtype), device="cuda")
        factors = {
            name: smoothing.factors(own[calibrated.in_engine(name)]).to(module.weight)
            for own in outcome.statistics
            for name, module in model.named_modules()
            if name.endswith("_proj")
        }
        for name, by in factors.items():
            model.get_submodule(name).weight /= by
        schemes.replace_projections(model, lambda w: gemm(schemes.quantized(w, scheme)))
        for name, by in factors.items():
            model.get_submodule(name).register_forward_pre_hook(lambda _, x, by=by: x[0] * by)
        return model

    check(f"{host.version} {scheme} {dtype}", answers, load, trained)
    return outcome.log


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_with_cuda_graphs(old_host, trained, scheme):
    check_on_load(old_host, trained, scheme)


@pytest.mark.parametrize(
    ("scheme", "operator"), [("int8wo", "wna16_gemm"), ("int8dq", "w8a8_gemm")]
)
def test_with_torch_compile(new_host, trained, scheme, operator):
    log = check_on_load(new_host, trained, scheme, {"TORCH_LOGS": "graph_code"}, **COMPILE)
    assert f"torch.ops.sglang_accel.{operator}" in log


def test_checkpoint_with_settings_for_each_module(new_host, trained, tmp_path):
    configs = {
        r"re:.*0\.self_attn\.k_proj": schemes.config("fp8dq-per_tensor"),
        r"re:.*\.down_proj": schemes.config("fp8dq-per_row"),
        r"re:.*\.o_proj": schemes.config("int8wo"),
        r"re:.*\.[qkvgu]\w*_proj": schemes.config("int4wo-128"),
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(trained, dtype=torch.bfloat16)
    folder = schemes.save(model, tmp_path, ao.FqnToConfig(configs), device="cuda")
    answers, report, _ = serve(new_host, folder, "bfloat16")
    assert report["scheme"] == "fp8dq-per_row+fp8dq-per_tensor+int4wo-128+int8wo"
    assert (report["notes"], report["decoded"]) == ({"shards in different schemes": 1}, 0)

    def load(gemm):
        return schemes.load_saved(folder, gemm, dtype=torch.bfloat16, device="cuda")

    check("checkpoint", answers, load, trained)
