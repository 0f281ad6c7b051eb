"""torchao's schemes and checkpoints in the real engine, with tiny models."""

import functools
import shutil

import pytest
import torch
import transformers
from torchao import quantization as ao

from sglang_accel_plugins.host import dry_run
from sglang_accel_plugins.quant.algorithms import smoothing
from tests.support import models, packages, reference, schemes
from tests.support.engines import CPU, from_disk, request, without_bytes
from tests.support.layers import decoded_int4_checkpoint, relative_error

# A prompt at a time, and no decode step: one scale for the whole input depends on the batch.
PREFILLS = [["generate", request([prompt], new_tokens=1)] for prompt in models.prompts(9, 14, 23)]
GENERATE = ["generate", request(models.prompts(5, 17), new_tokens=3)]
BY_SCORES = [scheme for scheme in schemes.ALL if scheme != "int8dq"]
WIDE = {"hidden_size": 256, "initializer_range": 0.05}


def engine(folder, calls=PREFILLS, **settings):
    return {"engine": CPU | {"model_path": str(folder), **settings}, "calls": calls}


def check(result, model, calls=slice(None)):
    reference.assert_matches([a for batch in result["answers"][calls] for a in batch], model)
    return without_bytes(result["info"]["accel_plugins"]["torchao"])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return models.save(models.llama(**WIDE), tmp_path_factory.mktemp("wide"))


def on_load(folder, scheme, ranks=1):
    gemm = functools.partial(schemes.on_cpu, scheme=scheme)
    return schemes.replace_projections(reference.load(folder), gemm, ranks)


@pytest.fixture(scope="module")
def each_scheme(old_host, wide):
    steps = (engine(wide, torchao_config=name, calibration="none") for name in BY_SCORES)
    results, _ = old_host.script(*steps)
    return dict(zip(BY_SCORES, results, strict=True))


@pytest.mark.parametrize("scheme", BY_SCORES)
def test_scheme_matches_torchao(each_scheme, wide, scheme):
    assert check(each_scheme[scheme], on_load(wide, scheme)) == {
        "backend": "reference",
        "scheme": scheme,
        "layers": 8,
        "fp8_prefill": 0,
        "fused_norms": 0 if "dq" in scheme else 4,
        "fused_activations": 0 if "dq" in scheme else 2,
        "left_alone": {"the embedding and the head stay 16-bit": 2},
        "notes": {},
        "ranks": 1,
    } | ({"calibration": "none"} if scheme.startswith("int4") else {})


SPY = """
import os, torch
def change():
    from sglang.srt.model_executor.model_runner import ModelRunner
    original, seen = ModelRunner.configure_kv_cache_dtype, {}
    def spy(runner):
        for name, module in runner.model.named_modules():
            def record(module, inputs, outputs, name=name):
                seen[name] = (inputs[0].clone(), outputs[0].clone())
                torch.save(seen, os.environ["SPY"])
            if name.endswith("_proj"):
                module.register_forward_hook(record)
        return original(runner)
    ModelRunner.configure_kv_cache_dtype = spy
"""
SHARDS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def test_int8dq_is_torchaos_on_smoothed_inputs(old_host, tmp_path):
    """A row's largest input falls on a tie, 127.5, so the last bit of a norm changes the scores."""
    model = models.with_outliers(models.llama())
    host = old_host.with_path(packages.add_host_change(tmp_path, SPY))
    step = engine(models.save(model, tmp_path / "model"), PREFILLS[-1:], torchao_config="int8dq")
    [result], outcome = host.script(step, variables={"SPY": str(tmp_path / "seen")})
    report, seen = result["info"]["accel_plugins"]["torchao"], torch.load(tmp_path / "seen")
    assert (report["scheme"], report["calibration"], report["notes"]) == ("int8dq", "measured", {})
    assert report["layers"] == len(seen) == 8
    for name, (x, out) in seen.items():
        parent, _, own = name.rpartition(".")
        shards = [model.get_submodule(f"{parent}.{shard}") for shard in SHARDS.get(own, [own])]
        weight = torch.cat([shard.weight for shard in shards])
        by = smoothing.factors(outcome.statistics[0][name])
        torch.testing.assert_close(out, schemes.on_cpu(weight / by, "int8dq")(x * by))
        if own in SHARDS:
            plain = schemes.on_cpu(weight, "int8dq")(x)
            assert relative_error(out, x @ weight.T) < relative_error(plain, x @ weight.T) / 2


def test_int8dq_without_calibration_has_16_bit_inputs(old_host, llama, tmp_path):
    saved = schemes.save(models.llama(), tmp_path, schemes.config("int8dq"))
    steps = [engine(saved), engine(llama, torchao_config="int8dq", calibration="none")]
    steps.append(engine(llama, [], torchao_config="int8dq", load_format="dummy"))
    *results, dummy = old_host.script(*steps)[0]
    assert not dummy["info"]["accel_plugins"]["torchao"]["notes"], "tuning needs the int8 kernels"
    for result in results:
        report = check(result, on_load(llama, "int8wo"))
        assert report["scheme"] == "int8dq"
        assert report["notes"] == {"16-bit inputs, since it is not calibrated": 8}


def test_each_rank_quantizes_its_part(new_host, wide):
    [result], _ = new_host.script(engine(wide, torchao_config="fp8dq-per_tensor", tp_size=2))
    assert check(result, on_load(wide, "fp8dq-per_tensor", ranks=2))["ranks"] == 2


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """It has biases, and q, k and v that differ in their schemes."""
    first, second = (f"model.layers.{i}.self_attn" for i in (0, 1))
    configs = {
        f"{first}.k_proj": schemes.config("fp8wo"),
        f"{second}.q_proj": None,
        f"{second}.o_proj": None,
        r"re:.*\.mlp\.\w+_proj": schemes.config("fp8dq-per_row"),
        "_default": schemes.config("int8wo"),
    }
    model = models.build(transformers.Qwen2Config(**models.SMALL)).bfloat16()
    folder = tmp_path_factory.mktemp("mixed")
    # With a list of its own, transformers quantizes the head too.
    with pytest.MonkeyPatch.context() as patch:  # It wants a GPU for fp8dq, but not to quantize.
        patch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)
        return schemes.save(model, folder, ao.FqnToConfig(configs), modules_to_not_convert=[])


@pytest.mark.parametrize("ranks", [1, 2])
def test_checkpoint_with_settings_for_each_module(host, mixed, ranks):
    [result], outcome = host.script(engine(mixed, [GENERATE], tp_size=ranks, log_level="warning"))
    assert check(result, schemes.load_saved(mixed, ranks=ranks)) == {
        "backend": "reference",
        "scheme": "fp8dq-per_row+fp8wo+int8wo",
        "layers": 7,
        "decoded": 1,
        # Each layer after a norm is in fp8dq, or in parts.
        **dict.fromkeys(("fp8_prefill", "fused_norms", "fused_activations"), 0),
        "left_alone": {"the embedding and the head stay 16-bit": 2, "came in 16 bits": 1},
        "notes": {"shards in different schemes": 1, "some shards in 16 bits": 1},
        "ranks": ranks,
    }
    assert "such as lm_head.weight, are decoded to 16 bits" in outcome.log


@pytest.mark.parametrize(("packing", "ranks"), [("tile_packed_to_4d", 2), ("plain", 1)])
def test_int4_checkpoint(old_host, packing, ranks):
    folder = schemes.INT4_CHECKPOINTS / packing
    step = engine(folder, [GENERATE], tp_size=ranks, skip_tokenizer_init=True)
    [result], _ = old_host.script(step)
    report = check(result, decoded_int4_checkpoint(folder))
    assert (report["scheme"], report["layers"], report["decoded"]) == ("int4wo-32", 4, 0)


def test_shards_that_are_fused_on_disk_and_updates(new_host, tmp_path):
    config = transformers.Phi3Config(**models.SMALL, pad_token_id=None)
    first, second = (
        schemes.save(models.build(config, i), tmp_path / str(i), schemes.config("fp8wo"))
        for i in (0, 1)
    )
    plain = models.save(models.build(config, 2), tmp_path / "plain")
    updates = [from_disk(folder) for folder in (second, plain)]
    calls = [GENERATE, updates[0], GENERATE, updates[1], GENERATE]
    [result], _ = new_host.script(engine(first, calls, tp_size=2, quantization="torchao"))
    assert check(result, schemes.load_saved(first), slice(0, 1))["layers"] == 8
    check(result, schemes.load_saved(second), slice(2, 3))

    check(result, on_load(plain, "fp8wo", ranks=2), slice(4, 5))


def test_quantized_embedding_and_a_rank_that_holds_only_padding(old_host, tmp_path):
    """On a CPU, SGLang pads the one key-value head and its queries to two."""
    configs = {"model.embed_tokens": schemes.config("fp8wo"), "_default": schemes.config("int8wo")}
    model, settings = models.llama(num_key_value_heads=1), {"include_input_output_embeddings": True}
    folder = schemes.save(model, tmp_path, ao.FqnToConfig(configs), **settings)
    [result], _ = old_host.script(engine(folder, [GENERATE], tp_size=2))
    assert check(result, schemes.load_saved(folder))["decoded"] == 2


def test_one_scale_for_the_batch_is_not_cut_into_chunks(old_host, llama):
    step = engine(llama, tp_size=2, enable_te=True, torchao_config="fp8dq-per_tensor")
    results, outcome = old_host.script(step)
    assert results is None
    assert "these layers have one scale for the whole batch" in outcome.log


def test_random_weights_take_the_schemes_of_the_config(old_host, mixed):
    [result], _ = old_host.script(engine(mixed, [], load_format="dummy"))
    report = result["info"]["accel_plugins"]["torchao"]
    assert (report["scheme"], report["layers"]) == ("fp8dq-per_row+fp8wo+int8wo", 7)


REFUSED = {
    "needs --torchao-config SCHEME, or a torchao checkpoint": ("wide", "--plugin", "torchao"),
    "Unknown scheme 'int4wo-48'. Valid torchao": ("wide", "--torchao-config", "int4wo-48"),
    "Valid torchao schemes are int4wo-32": ("wide", "--torchao-config", "int4-64"),
    "already in fp8dq-per_row and fp8wo and int8wo": ("mixed", "--torchao-config", "int8wo"),
    "with --no-plugin torchao": ("wide", "--torchao-config", "int8wo", "--quantization", "fp8"),
    "already quantized (torchao)": ("mixed", "--plugin", "gemlite"),
    "--quantization asks for modelopt_fp8": ("mixed", "--quantization", "modelopt_fp8"),
    "from --load-format pt": ("mixed", "--load-format", "pt"),
    "its format is IntxWeightOnlyConfig": ("intx",),
    "its weights are pickled": ("pickled",),
}


def test_what_cannot_be_served_stops_the_launcher(host, wide, mixed, tmp_path):
    intx = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    pickled = shutil.copytree(mixed, tmp_path / "pickled", ignore=shutil.ignore_patterns("model*"))
    (pickled / "pytorch_model.bin").write_bytes(b"never read")
    folders = {"wide": wide, "mixed": mixed, "pickled": str(pickled)}
    folders["intx"] = schemes.save(models.llama(), tmp_path / "intx", intx)
    steps = [
        {"flags": ["--model-path", folders[folder], *dry_run.FLAGS, *flags]}
        for folder, *flags in REFUSED.values()
    ]
    for message, result in zip(REFUSED, host.script(*steps)[0], strict=True):
        assert message in result["error"]
