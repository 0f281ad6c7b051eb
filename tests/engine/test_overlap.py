"""The te-overlap plugin in the real engine at TP 2, over gloo."""

import re

import pytest
import torch
import transformers

from tests.support import calibrated, fp8, models, packages, reference
from tests.support.engines import CPU, request

OVERLAP = {
    "tp_size": 2,
    "plugin": ["te-overlap"],
    "te_backend": "torch",
    "te_min_tokens": 33,
    "chunked_prefill_size": 128,
    "disable_radix_cache": True,
}
COUNT = ["get_server_info", {}]
FAMILIES = {
    "llama": transformers.LlamaConfig(**models.SMALL, attention_bias=True),
    "mistral": transformers.MistralConfig(**models.SMALL, sliding_window=None),
    "qwen2": transformers.Qwen2Config(**models.SMALL),
    "qwen3": transformers.Qwen3Config(**models.SMALL, head_dim=32),
    "arcee": transformers.ArceeConfig(**models.SMALL),  # Is not built from Llama's classes.
}


def engine(folder, **settings):
    return CPU | OVERLAP | {"model_path": str(folder)} | settings


def generate(*lengths, new_tokens=3):
    return ["generate", request(models.prompts(*lengths), new_tokens)]


def counters(info):
    return info["internal_states"][0]["accel_counters"]["te-overlap"]


def test_every_threshold(host, llama):
    # Around the least, each size that start-up prepared, and the size of a chunk of a prompt.
    overlapped = {1: 0, 32: 0, 33: 1, 34: 1, 63: 1, 64: 1, 65: 1, 95: 1, 96: 1, 97: 1, 127: 1}
    overlapped |= {128: 1, 129: 1, 128 + 32: 1, 128 + 33: 2, 3 * 128 + 77: 4}
    calls = [call for length in overlapped for call in (generate(length), COUNT)]
    (result,), _ = host.script({"engine": engine(llama), "calls": calls})

    answers = [answer for batch in result["answers"][::2] for answer in batch]
    reference.assert_matches(answers, reference.load(llama))
    counts = [0, *(counters(info)["prefills"] for info in result["answers"][1::2])]
    assert dict(zip(overlapped, torch.tensor(counts).diff().tolist(), strict=True)) == overlapped
    assert counters(result["info"])["products"] == 8 * counts[-1]

    report = result["info"]["accel_plugins"]["te-overlap"]
    assert (report["backend"], report["layers"], report["ranks"]) == ("torch", 8, 2)
    assert list(report["tokens"]) == ["33-64", "65-96", "97-128", "more"]
    assert set(report["tokens"].values()) <= {"2 chunks", "4 chunks"}


@pytest.mark.parametrize("family", FAMILIES)
def test_model_family(either_host, tmp_path, family):
    model = models.build(FAMILIES[family]).requires_grad_(False)
    settings = engine(models.save(model, tmp_path), plugin=[], enable_te=True)
    (result,), _ = either_host.script({"engine": settings, "calls": [generate(71, 5, 18, 150)]})
    reference.assert_matches(result["answers"][0], model)
    assert counters(result["info"])["prefills"] >= 2


# Logs what each batch that overlaps holds. After its first request, only decoding has a prefix.
SPY = """
def change():
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.runtime_context import get_forward

    def forward(self, q, k, v, batch, *rest, original=RadixAttention.forward, **more):
        if get_forward().sp_active:
            mixed = any((batch.extend_prefix_lens_cpu or [])[1:])
            print("overlapped", "MIXED" if mixed else batch.forward_mode.name, flush=True)
        return original(self, q, k, v, batch, *rest, **more)

    RadixAttention.forward = forward
"""


def test_prefills_mixed_with_decoding(host, llama, tmp_path):
    # SGLang mixes only batches that ask for no scores, so the tokens themselves are compared.
    prompts = models.prompts(9, 401, 30, 300)
    sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    step = {
        "engine": engine(llama, enable_mixed_chunk=True),
        "calls": [["generate", {"input_ids": prompts, "sampling_params": sampling}]],
    }
    (result,), outcome = host.with_path(packages.add_host_change(tmp_path, SPY)).script(step)

    assert "overlapped MIXED" in outcome.output
    assert "overlapped DECODE" not in outcome.output
    model = reference.load(llama)
    for prompt, answer in zip(prompts, result["answers"][0], strict=True):
        logits = model(torch.tensor([prompt + answer["output_ids"]])).logits[0]
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == answer["output_ids"]


def test_with_4_bit_layers_and_flashinfer(new_host, llama):
    plugins = {"plugin": ["te-overlap", "flashinfer"], "torchao_config": "gemlite-4-64"}
    step = {"engine": engine(llama, **plugins), "calls": [generate(71, 5, 150)]}
    (result,), outcome = new_host.script(step)
    reference.assert_matches(result["answers"][0], calibrated.load(llama, outcome.statistics))
    layers = {name: entry["layers"] for name, entry in result["info"]["accel_plugins"].items()}
    assert layers == {"flashinfer": 7, "gemlite": 8, "te-overlap": 8}
    assert counters(result["info"])["prefills"] >= 2


@pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)
def test_with_fp8_layers(either_host, tmp_path, algorithm):
    folder = fp8.save(models.llama(), tmp_path, algorithm)
    step = {"engine": engine(folder), "calls": [generate(*range(1, 25), new_tokens=2)]}
    (result,), _ = either_host.script(step)
    expected = reference.logprobs(fp8.load(folder, 2), result["answers"][0])
    fp8.assert_matches(reference.engine_logprobs(result["answers"][0]), expected)
    report = result["info"]["accel_plugins"]["modelopt-fp8"]
    assert report["fused_norms"] == (4 if algorithm == fp8.STATIC else 0)
    assert counters(result["info"])["prefills"] >= 2


def test_embeddings(old_host, llama):
    text = models.TEXT[:71].decode()
    prompt = transformers.AutoTokenizer.from_pretrained(llama).encode(text)
    step = {"engine": engine(llama, is_embedding=True), "calls": [["encode", {"prompt": text}]]}
    (result,), _ = old_host.script(step)
    last = reference.load(llama).model(torch.tensor([prompt])).last_hidden_state[0, -1]
    torch.testing.assert_close(torch.tensor(result["answers"][0]["embedding"]), last / last.norm())
    assert counters(result["info"])["prefills"] == 1


# A slow link, in one of the two paths.
SLOW = """
import time

def change():
    import torch.distributed as dist
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    def slow(original, is_slow):
        def call(*arguments, **keywords):
            time.sleep(0.1 * is_slow(*arguments))
            return original(*arguments, **keywords)
        return call

    GroupCoordinator.all_reduce = slow(GroupCoordinator.all_reduce, lambda _, x: len(x) > 64)
    # Every chunk of 64 tokens or fewer is as small as this.
    dist.reduce_scatter_tensor = slow(dist.reduce_scatter_tensor, lambda _, x: len(x) <= 32)
"""


def test_a_named_backend_warns_where_it_loses(old_host, llama, tmp_path):
    slowed = old_host.with_path(packages.add_host_change(tmp_path, SLOW))
    (result,), outcome = slowed.script({"engine": engine(llama, log_level="warning")})
    assert "chunks" in result["info"]["accel_plugins"]["te-overlap"]["tokens"]["33-64"]
    [warning] = [line for line in outcome.log.splitlines() if "timed it as slower" in line]
    figures = re.findall(r"([\d.]+) ms against ([\d.]+) at (\d+) tokens", warning)
    assert all(float(own) > float(hosts) for own, hosts, _ in figures)
    assert {"33", "64"} <= {tokens for *_, tokens in figures}
    assert "at 128 tokens" not in warning


def test_auto_overlaps_only_where_it_wins(old_host, llama, tmp_path):
    slowed = old_host.with_path(packages.add_host_change(tmp_path, SLOW))
    calls = [generate(50), COUNT, generate(120), COUNT]
    settings = engine(llama, te_backend="auto", log_level="warning")
    (result,), outcome = slowed.script({"engine": settings, "calls": calls})

    tokens = result["info"]["accel_plugins"]["te-overlap"]["tokens"]
    assert (tokens["33-64"], tokens["97-128"]) == ("off", "2 chunks")
    assert "te-overlap is off for prefills of 33-64" in outcome.log
    assert [counters(info)["prefills"] for info in result["answers"][1::2]] == [0, 1]
    reference.assert_matches(result["answers"][0] + result["answers"][2], reference.load(llama))


FAILS_ON_RANK_1 = """
def change():
    import datetime
    import torch.distributed as dist
    from sglang_accel_plugins.te_overlap import agreement

    def gather(*arguments, original=dist.all_gather_into_tensor, **keywords):
        if dist.get_rank() == 1:
            raise RuntimeError("the link is down")
        return original(*arguments, **keywords)

    dist.all_gather_into_tensor = gather
    agreement.TIMEOUT_AFTER_FAILURE = datetime.timedelta(seconds=2)
"""


def test_failure_on_one_rank_ends_the_engine(old_host, llama, tmp_path):
    broken = old_host.with_path(packages.add_host_change(tmp_path, FAILS_ON_RANK_1))
    results, outcome = broken.script({"engine": engine(llama)})
    assert results is None
    assert "failed on rank 1 (RuntimeError: the link is down)" in outcome.log


def test_refused_settings(host, llama):
    refusals = [
        ({"tp_size": 1}, "with --tp 1 there is none"),
        ({"te_backend": "nccl"}, "takes auto, te, torch, not 'nccl'"),
        ({"te_backend": "te"}, "--te-backend te needs GPUs"),
        ({"te_min_tokens": 0}, "has to be 1 or more"),
        ({"te_min_tokens": 129}, "have up to 128 tokens"),
        ({"plugin": []}, "turns on no plugin"),
        ({"pp_size": 2}, "cannot be combined with --pp-size"),
        ({"attn_dp_size": 2}, "cannot be combined with --"),
        ({"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}, "-lora"),
        ({"speculative_algorithm": "NGRAM"}, "cannot be combined with --speculative-algorithm"),
        ({"cpu_offload_gb": 1}, "cannot be combined with --cpu-offload-gb"),
        ({"enable_deterministic_inference": True, "attention_backend": "triton"}, "another order"),
    ]
    results, _ = host.script(*({"engine": engine(llama, **change)} for change, _ in refusals))
    for result, (_, message) in zip(results, refusals, strict=True):
        assert (result["type"], message in result["error"]) == ("AccelError", True), result


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.GemmaConfig(**models.SMALL, head_dim=32), "do their own communication"),
        (
            transformers.Qwen3MoeConfig(**models.SMALL, num_experts=2, num_experts_per_tok=1),
            "it has MoE experts",
        ),
    ],
    ids=["gemma", "moe"],
)
def test_other_models_are_refused_before_their_weights_load(either_host, tmp_path, config, cause):
    folder = models.save(models.build(config), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    results, outcome = either_host.script({"engine": engine(folder)})
    assert results is None
    assert cause in outcome.log
