"""The published SmolLM2-135M-Instruct in the real engine on a GPU, beside references on the CPU."""

import functools

import pytest
import torch
import transformers

from sglang_accel_plugins.cli.compare.accuracy import SCORING_TEXT
from sglang_accel_plugins.quant.algorithms import text_samples
from tests.support import fp8, models, published, reference, schemes
from tests.support.engines import ACCEL, GPU, as_flags, request

pytestmark = pytest.mark.gpu

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def in_int8(folder, dtype):
    def gemm(weight):
        matrix = schemes.values(schemes.quantized(weight, "int8wo"))
        return lambda x: x @ matrix.to(x).T

    return schemes.replace_projections(reference.load(folder, dtype=dtype), gemm)


# For each: its plugin, and the model that the engine should equal, in a 16-bit type.
SCHEMES = {
    "gemlite-32-4-64": ("gemlite", functools.partial(reference.load, bits=4)),
    "int8wo": ("torchao", in_int8),
    "FP8": ("modelopt-fp8", fp8.load),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scores_and_text(old_host, tmp_path, scheme, dtype):
    (plugin, load), source = SCHEMES[scheme], models.smollm2()
    folder, flags = source, ["--torchao-config", scheme, "--calibration", "none"]
    if scheme == "FP8":
        folder, flags = str(tmp_path / "fp8"), []
        assert old_host.accel("quantize", source, folder, "--samples", 32).code == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompts = text_samples.tokenize(text_samples.read(SCORING_TEXT, 8, 128), tokenizer, 8, 128)
    question = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    command = [*ACCEL, "serve", folder, *flags, *as_flags(GPU | {"dtype": dtype})]
    with old_host.serve([*command, "--enable-metrics"], dry=False) as (send, _):
        # A batch for the prefill kernels, and then few enough tokens for those of decoding.
        answers = send("/generate", request(prompts, 16))
        answers += send("/generate", request([prompts[0][:8]], 64))
        greedy = {"temperature": 0, "max_new_tokens": 32}
        text = send("/generate", {"text": question, "sampling_params": greedy})["text"]
        report, metrics = send("/server_info")["accel_plugins"][plugin], send("/metrics")
    print(f"TEXT {scheme} {dtype}: {text!r}, holding {report['weight_share']:.0%} of the weights")
    assert (report["backend"], report["layers"]) == ("triton", 120)
    assert f'plugin="{plugin}"' in metrics
    assert "Paris" in text

    # The yardstick is the same model in the engine's type. The right answer is that model in fp32.
    model = load(folder, dtype=getattr(torch, dtype))
    rounded = reference.logprobs(model.cuda(), answers)
    exact = reference.logprobs(model.cpu().float(), answers)
    unquantized = reference.logprobs(reference.load(source), answers)
    reference.assert_as_near(f"{scheme} {dtype}", answers, exact, rounded, unquantized)
    if dtype == "float16":  # In bf16, rounding moves the scores as far as 8-bit weights do.
        ours = reference.engine_logprobs(answers)
        assert (ours - exact).abs().mean() < (unquantized - exact).abs().mean()


@pytest.mark.parametrize(
    ("scheme", "is_saved", "most"),
    [("gemlite-32-4-64", False, 0.10), ("int4wo-64", False, 0.10), ("int4wo-64", True, 0.085)],
)
def test_calibrated_4_bits_stay_near_the_unquantized_model(
    old_host, tmp_path, scheme, is_saved, most
):
    keywords = {"model_path": models.smollm2(), "torchao_config": scheme}
    if is_saved:
        keywords = {"model_path": str(tmp_path / "saved")}
        made = old_host.accel(
            "quantize", models.smollm2(), tmp_path / "saved", "--algorithm", scheme
        )
        assert made.code == 0
    texts = published.texts()
    step = {
        "engine": GPU | keywords | {"dtype": "bfloat16", "enable_return_hidden_states": True},
        "calls": [["generate", published.request(samples)] for samples in texts.values()],
    }
    [result], _ = old_host.script(step, dry=False)
    [report] = result["info"]["accel_plugins"].values()
    assert (report["backend"], report["layers"]) == ("triton", 120)
    assert report.get("calibration") == (None if is_saved else "measured")
    pairs = zip(texts.values(), result["answers"], strict=True)
    assert max(published.kl(*pair, device="cuda") for pair in pairs) <= most
