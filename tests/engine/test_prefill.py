"""`--torchao-prefill fp8`, and norms and activations inside packed layers, in the real engine."""

import pytest
import transformers

from sglang_accel_plugins.host import dry_run
from tests.support import adapters, calibrated, models, packages, reference, schemes
from tests.support.engines import CPU, from_disk, request
from tests.support.layers import decoded_int4_checkpoint

SHORT = ["generate", request(models.prompts(128), new_tokens=1)]
LONG = ["generate", request(models.prompts(129), new_tokens=1)]
OVERLAP = {"plugin": "te-overlap", "tp_size": 2, "te_backend": "torch"}
COUNTS = ("fp8_prefill", "fused_norms", "fused_activations")


def engine(folder, calls, **settings):
    keywords = CPU | {
        "model_path": str(folder),
        "torchao_prefill": "fp8",
        "disable_radix_cache": True,
    }
    return {"engine": keywords | settings, "calls": calls}


def counts(result, plugin="gemlite"):
    return tuple(result["info"]["accel_plugins"][plugin][key] for key in COUNTS)


def assert_in_fp8(answers, model, ranks=1):
    """By the mean, since the last bit of a sum can send one input to its FP8 neighbour."""
    ours, in_16_bits = reference.engine_logprobs(answers), reference.logprobs(model, answers)
    expected = reference.logprobs(reference.with_fp8_prefill(model, ranks), answers)
    assert (ours - expected).abs().mean() < 0.1 * (in_16_bits - expected).abs().mean()


def test_only_many_tokens_are_in_fp8_and_updates_too(host, llama, tmp_path):
    other = models.save(models.llama(seed=1), tmp_path)
    calls = [SHORT, LONG, from_disk(other), LONG]
    [result], outcome = host.script(engine(llama, calls, torchao_config="gemlite-4-64"))
    assert counts(result) == (8, 4, 2)
    short, long, _, updated = result["answers"]
    reference.assert_matches(short, calibrated.load(llama, outcome.statistics))
    assert_in_fp8(long, calibrated.load(llama, outcome.statistics))
    assert_in_fp8(updated, calibrated.load(other, outcome.statistics))


def test_int4_checkpoint(old_host):
    folder = schemes.INT4_CHECKPOINTS / "plain"
    [result], _ = old_host.script(engine(folder, [LONG], skip_tokenizer_init=True))
    assert counts(result, "torchao") == (4, 2, 1)
    assert_in_fp8(result["answers"][0], decoded_int4_checkpoint(folder))


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        (transformers.Qwen3Config(**models.SMALL, head_dim=32), {}, (8, 4, 2)),
        (
            transformers.LlamaConfig(**models.SMALL),
            {"plugin": "flashinfer"},
            (8, 0, 0),
        ),
    ],
    ids=["qwen3", "beside flashinfer"],
)
def test_other_models(new_host, tmp_path, config, settings, expected):
    folder = models.save(models.build(config), tmp_path)
    [result], outcome = new_host.script(
        engine(folder, [LONG], torchao_config="gemlite-4-64", **settings)
    )
    assert counts(result) == expected
    assert_in_fp8(result["answers"][0], calibrated.load(folder, outcome.statistics))


def test_two_ranks_with_and_without_overlap(old_host, llama):
    """In the smallest prefill that overlaps, each chunk is still in FP8."""
    overlapped = ["generate", request(models.prompts(768), new_tokens=1)]
    step = engine(
        llama, [LONG, overlapped], **OVERLAP, torchao_config="gemlite-4-64", te_min_tokens=768
    )
    [result], outcome = old_host.script(step)
    assert counts(result) == (8, 0, 0)
    [state] = result["info"]["internal_states"]
    assert state["accel_counters"]["te-overlap"]["prefills"] == 1
    for answers in result["answers"]:
        assert_in_fp8(answers, calibrated.load(llama, outcome.statistics), ranks=2)


def test_two_ranks_with_fused_norms(new_host, llama):
    [result], outcome = new_host.script(
        engine(llama, [LONG], torchao_config="gemlite-4-64", tp_size=2)
    )
    assert counts(result) == (8, 4, 2)
    assert_in_fp8(result["answers"][0], calibrated.load(llama, outcome.statistics), ranks=2)


def test_lora(old_host, llama, tmp_path):
    host = old_host.with_path(packages.add_host_change(tmp_path, packages.WITHOUT_CUDA))
    adapt = adapters.save(models.llama(), tmp_path / "adapter")
    lora = {"lora_paths": [f"own={tmp_path / 'adapter'}"], "lora_backend": "torch_native"}
    calls = [["generate", LONG[1] | {"lora_path": ["own"]}]]
    [result], outcome = host.script(engine(llama, calls, torchao_config="gemlite-4-64", **lora))
    assert counts(result) == (8, 0, 0)
    assert_in_fp8(result["answers"][0], adapt(calibrated.load(llama, outcome.statistics)))


REFUSED = {
    "--torchao-prefill 'fp8' turns on no plugin": ("fp8",),
    "takes only fp8, not 'fp4'": ("FP4", "--torchao-config", "int4wo-64"),
    "at most 4 bits, and this model has none": ("fp8", "--torchao-config", "gemlite-8-64"),
    "use --torchao-config fp8dq-per_row": ("fp8", "--torchao-config", "int8wo"),
    "prefills have at most 128": ("fp8", "--plugin", "gemlite", "--chunked-prefill-size", "128"),
    "--te-min-tokens has to be 768 or more": (
        *("fp8", "--plugin", "gemlite", "--enable-te", "--tp", "2", "--te-min-tokens", "767"),
    ),
}


def test_what_cannot_be_served_stops_the_launcher(host, llama):
    start = ["--model-path", llama, *dry_run.FLAGS, "--torchao-prefill"]
    results, _ = host.script(*({"flags": [*start, *flags]} for flags in REFUSED.values()))
    for message, result in zip(REFUSED, results, strict=True):
        assert message in result["error"]
