"""`sglang-accel inspect`, on config files in the shapes that checkpoints have them."""

import json

import pytest

from sglang_accel_plugins import cli

OWN, CONFIG = "hf_quant_config.json", "config.json"
FP8_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}


def own(**settings):
    return {OWN: {"producer": {"name": "modelopt", "version": "0.30"}, "quantization": settings}}


def inline(**settings):
    return {CONFIG: {"model_type": "llama", "quantization_config": settings}}


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(files, *flags):
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / name).write_bytes(data)
        code, printed = cli.main(["inspect", str(tmp_path), *flags]), capsys.readouterr()
        assert code == bool(printed.err)
        return printed.err or (json.loads(printed.out) if flags else printed.out)

    return run


OURS, HOST = "modelopt-fp8", "sglang"
CASES = {
    "own file beside a plain config": (
        own(quant_algo="FP8", kv_cache_quant_algo="FP8") | {CONFIG: {"model_type": "llama"}},
        ("FP8", "FP8", OURS),
    ),
    "null cache": (own(quant_algo="FP8", kv_cache_quant_algo=None), ("FP8", None, OURS)),
    "cache as a string": (inline(quant_algo="FP8", kv_cache_scheme="fp8"), ("FP8", "FP8", OURS)),
    "cache as an object": (
        inline(quant_algo="FP8", kv_cache_scheme=FP8_SCHEME, quant_method="modelopt"),
        ("FP8", "FP8", OURS),
    ),
    "letter case": (
        {OWN: {"Quantization": {"QUANT_ALGO": " fp8_pb_wo", "kv_cache_quant_algo": "None"}}},
        ("FP8_PB_WO", None, OURS),
    ),
    "flat own file": ({OWN: {"quant_algo": "FP8"}}, ("FP8", None, OURS)),
    "method alone": (inline(quant_method="modelopt_fp8"), ("FP8", None, OURS)),
    "in the text model's config": (
        {CONFIG: {"text_config": inline(quant_algo="FP8")[CONFIG]}},
        ("FP8", None, OURS),
    ),
    "NVFP4": (own(quant_algo="NVFP4", kv_cache_quant_algo="FP8"), ("NVFP4", "FP8", HOST)),
    "AWQ": (own(quant_algo="W4A16_AWQ", group_size=0), ("W4A16_AWQ", None, HOST)),
    "mixed": (
        own(quant_algo="MIXED_PRECISION")
        | inline(quant_algo="MIXED_PRECISION", quant_method="fp8"),
        ("MIXED_PRECISION", None, HOST),
    ),
    "another cache": (own(quant_algo="FP8", kv_cache_quant_algo="INT8"), ("FP8", "INT8", HOST)),
    "cache alone": (own(quant_algo=None, kv_cache_quant_algo="FP8"), (None, "FP8", HOST)),
    "left-over own file": (own(quant_algo="FP8") | inline(quant_method="awq"), ("FP8", None, HOST)),
    "another format": (inline(quant_method="quark"), ("QUARK", None, HOST)),
    "16-bit": ({CONFIG: {"model_type": "llama"}}, (None, None, HOST)),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_what_it_holds_and_who_serves_it(inspect, files, expected):
    facts = inspect(files, "--json")
    assert (facts["algorithm"], facts["kv_cache"], facts["served_by"]) == expected
    assert facts["format"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(inspect, encoding):
    text = json.dumps(own(quant_algo="FP8_PB_WO", exclude_modules="lm_head")[OWN], indent=2)
    facts = inspect({OWN: text.replace("\n", "\r\n").encode(encoding)}, "--json")
    assert (facts["group_size"], facts["excluded"]) == (128, ["lm_head"])
    assert facts["producer"] == "modelopt 0.30"


def test_disagreements_are_named_and_the_own_file_counts(inspect):
    files = own(quant_algo="FP8", kv_cache_quant_algo="FP8", exclude_modules=["a", "b"])
    text = inspect(files | inline(quant_algo="NVFP4", ignore=["b", "c"]))
    assert "Algorithm:  FP8\nKV cache:   FP8\nExcluded:   a, b\n" in text
    assert f"disagree on the algorithm: FP8 against NVFP4. {OWN} is followed." in text
    assert "disagree on the KV cache: FP8 against none" in text
    assert "disagree on the excluded layers: only one of them has a, c." in text


MOE = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8}
ROWS = "FP8_PER_CHANNEL_PER_TOKEN"


@pytest.mark.parametrize(
    ("config", "files", "served_by", "said"),
    [
        (MOE, own(quant_algo="FP8"), OURS, "are left to SGLang's FP8"),
        (MOE, own(quant_algo=ROWS, exclude_modules=["*.mlp.experts*"]), OURS, "stay 16-bit"),
        (MOE, own(quant_algo=ROWS), OURS, OURS),
        ({"architectures": ["AfmoeForCausalLM"]}, own(quant_algo=ROWS), None, "the MoE experts"),
        ({"architectures": ["GptOssForCausalLM"]}, own(quant_algo="FP8"), None, "cannot load"),
        ({"architectures": ["BloomForCausalLM"]}, {}, HOST, "No plugin is tested with Bloom"),
    ],
)
def test_it_promises_no_more_than_would_happen(inspect, config, files, served_by, said):
    assert inspect({CONFIG: config} | files, "--json")["served_by"] == served_by
    assert said in inspect({})


def test_order_null_and_absence_are_no_disagreement(inspect):
    files = own(quant_algo="FP8", kv_cache_quant_algo=None, exclude_modules=["a", "b"])
    facts = inspect(files | inline(quant_algo="fp8", ignore=["b", "a"]), "--json")
    assert facts["disagreements"] == []


def test_names_cannot_act_on_the_terminal(inspect):
    assert r"Excluded:   \x1b[2J\n" in inspect(own(quant_algo="FP8", exclude_modules=["\x1b[2J\n"]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({OWN: b'{"quantization": {\n'}, f"{OWN} is not valid JSON: Expecting property name"),
        ({CONFIG: b" \n"}, f"{CONFIG}: it is empty"),
        ({OWN: b'{"a": "\xe9"}'}, f"{OWN}: 'utf-8' codec"),
        ({OWN: b"[" * 100_000}, f"{OWN}: it nests deeper than 32 levels"),
        ({OWN: [1]}, f"{OWN} does not hold a JSON object"),
        ({OWN: {"quantization": {}}}, f"{OWN} has no quant_algo"),
        (own(quant_algo=8), f"{OWN}: quant_algo should be a string, not 8"),
        (own(quant_algo="FP8", exclude_modules=[1]), "exclude_modules should be a list of names"),
        (inline(quant_algo="FP8", kv_cache_scheme={"type": "float"}), f"{CONFIG}: kv_cache_scheme"),
        ({}, f"Found neither {CONFIG} nor {OWN}"),
    ],
)
def test_broken_files(inspect, files, message):
    assert message in inspect(files)
