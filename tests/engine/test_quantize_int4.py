"""`sglang-accel quantize --algorithm int4wo-G`, and serving what it writes."""

import json

import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.cli import quantize
from tests.support import architectures, experts, models, published, reference, vision
from tests.support.engines import CPU, request

GENERATE = ["generate", request(models.prompts(5, 40), new_tokens=3)]
FEW = ["--samples", "4", "--max-length", "128"]


def write(source, out, *options, algorithm="int4wo-64"):
    assert quantize.main([str(source), str(out), "--algorithm", algorithm, *options]) == 0
    return str(out)


def decoded(folder):
    """The quantized weights as torchao reads them. It cannot dequantize these without mslk."""
    with safetensors.safe_open(file := f"{folder}/model.safetensors", "pt") as opened:
        state, _ = unflatten_tensor_state_dict(safetensors.torch.load_file(file), opened.metadata())
    weights = {}
    for name, own in state.items():
        if type(own) is not torch.Tensor:
            halves = torch.stack([own.qdata & 15, own.qdata >> 4 & 15], -1).flatten(-2)
            codes = torch.where(halves > 7, halves - 16, halves).unflatten(
                -1, (-1, own.block_size[-1])
            )
            weights[name] = (
                codes * own.scale.mT[..., None].float() + own.zero_point.mT[..., None]
            ).flatten(-2)
    return weights


def as_saved(source, folder):
    model = reference.load(source)
    for name, weight in decoded(folder).items():
        original = model.get_parameter(name)
        assert (weight - original).norm() < 0.2 * original.norm()
        original.copy_(weight)
    return model


@pytest.mark.slow
def test_smollm2_stays_nearer_than_on_load(old_host, tmp_path):
    folder, texts = write(models.smollm2(), tmp_path / "out"), published.texts()
    settings = {"enable_return_hidden_states": True, "disable_radix_cache": True}
    calls = [["generate", published.request(samples)] for samples in texts.values()]
    [result], _ = old_host.script(
        {"engine": CPU | settings | {"model_path": folder}, "calls": calls}
    )
    report = result["info"]["accel_plugins"]["torchao"]
    assert (report["scheme"], report["layers"], report["decoded"]) == ("int4wo-64", 120, 0)
    assert "calibration" not in report
    for samples, answers in zip(texts.values(), result["answers"], strict=True):
        assert published.kl(samples, answers) <= 0.085


MODELS = {
    "biases and a tied head": (
        transformers.Qwen2Config(**models.SMALL, tie_word_embeddings=True),
        8,
    ),
    "fused on disk": (transformers.Phi3Config(**models.SMALL, pad_token_id=None), 8),
}


@pytest.mark.parametrize(("config", "layers"), MODELS.values(), ids=MODELS)
def test_the_engine_serves_what_torchao_reads(new_host, tmp_path, config, layers):
    source = models.save(models.build(config), tmp_path / "source")
    folder = write(source, tmp_path / "out", *FEW, algorithm="int4wo-32")
    [result], _ = new_host.script({"engine": CPU | {"model_path": folder}, "calls": [GENERATE]})
    report = result["info"]["accel_plugins"]["torchao"]
    assert (report["scheme"], report["layers"], report["decoded"]) == ("int4wo-32", layers, 0)
    reference.assert_matches(result["answers"][0], as_saved(source, folder))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters()
    assert {name for name, weight in loaded if hasattr(weight, "qdata")} == set(decoded(folder))


def test_experts_with_tensor_parallelism(old_host, tmp_path):
    source = models.save(experts.build("GLM-4-MoE"), tmp_path / "source")
    folder = write(source, tmp_path / "out", *FEW)
    engine = CPU | {"model_path": folder, "tp_size": 2}
    [result], _ = old_host.script({"engine": engine, "calls": [GENERATE]})
    report = result["info"]["accel_plugins"]["torchao"]
    assert (report["layers"], report["expert_layers"], report["decoded"]) == (10, 2, 0)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters()
    assert {name for name, weight in loaded if hasattr(weight, "qdata")} == set(decoded(folder))
    reference.assert_matches(result["answers"][0], as_saved(source, folder))


def test_experts_get_the_names_that_each_model_reads(new_host, tmp_path):
    names = [
        f"{name}ForCausalLM" for name in ("Mixtral", "Lfm2Moe", "NemotronH", "GraniteMoeHybrid")
    ]
    cases = {}
    for name in (*names, "Llama4ForConditionalGeneration"):
        source, shared = (
            architectures.save(name, tmp_path / name),
            ["--enable-multimodal"] * (name not in names),
        )
        cases[name, "stock"] = source, shared, []
        cases[name] = write(source, tmp_path / f"{name}.out", *FEW), shared, []
    loaded = new_host.load(cases)
    for name in (*names, "Llama4ForConditionalGeneration"):
        assert ("expert_layers" in loaded[name]["report"]["torchao"]) == ("Hybrid" not in name)
        for own, right in loaded[name, "stock"]["weights"].items():
            assert (loaded[name]["weights"][own] - right).norm() <= 0.2 * right.norm(), (name, own)


def test_vision_language_model(old_host, tmp_path):
    text = models.save(vision.text_model(), tmp_path / "text")
    source = models.save(vision.text_model(), tmp_path / "source")
    shown = vision.add_encoder(source)
    files = [tmp_path / "source" / f"{part}.safetensors" for part in ("model", "visual")]
    tensors = [safetensors.torch.load(file.read_bytes()) for file in files]
    safetensors.torch.save_file(tensors[0] | tensors[1], files[0])
    folder = write(source, tmp_path / "out", *FEW)
    step = {"engine": CPU | {"model_path": folder}, "calls": [["generate", shown]]}
    [result], _ = old_host.script(step)
    assert result["info"]["accel_plugins"]["torchao"]["layers"] == 8
    reference.assert_close(*vision.scores(source, as_saved(text, folder), result["answers"][0]))


def test_own_text_and_force(llama, tmp_path):
    before = decoded(write(llama, out := tmp_path / "out", *FEW))
    (out / "notes.md").write_text("mine")
    (file := tmp_path / "own.jsonl").write_text(json.dumps({"text": "Tides turn twice a day."}))
    with pytest.raises(AccelError, match="replace it with --force"):
        write(llama, out)
    after = decoded(write(llama, out, "--force", "--calibration", str(file)))
    assert not any(torch.equal(before[name], after[name]) for name in before)
    assert (out / "notes.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--algorithm", "int4wo-256"], "Use --algorithm int4wo-128"), (["--kv-cache"], "Drop --kv")],
)
def test_refusals_leave_nothing(llama, tmp_path, options, cause):
    with pytest.raises(AccelError, match=cause):
        write(llama, tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())
