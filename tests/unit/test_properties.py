"""What holds for any input to packing, scheme names and config reading. The seeds are fixed."""

import copy
import json
import tempfile
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_accel_plugins import AccelError, Checkpoint, ModelFiles
from sglang_accel_plugins.cli import inspect
from sglang_accel_plugins.core import manager
from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.host import config_file
from sglang_accel_plugins.kernels.wna16 import reference
from sglang_accel_plugins.quant.formats import modelopt
from sglang_accel_plugins.quant.formats.torchao import config as torchao
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES as TORCHAO_SCHEMES
from sglang_accel_plugins.settings import read_settings
from sglang_accel_plugins.torchao import parse as parse_torchao
from tests.support.schemes import INT4_CHECKPOINTS

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PACKINGS, BITS = st.sampled_from([8, 16, 32]), st.sampled_from([4, 8])
GROUPS = st.none() | st.integers(5, 20).map(lambda n: 1 << n)
SCHEMES = st.builds("gemlite-{}-{}-{}".format, PACKINGS, BITS, GROUPS)
WORDS = st.from_regex(
    "quant_algo|quantization|quant_method|kv_cache_scheme|exclude_modules|producer|group_size|"
    "type|num_bits|FP8|modelopt|torchao|_type|_data|FqnToConfig|fqn_to_config|PerRow",
    fullmatch=True,
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
GOOD_CONFIGS = [
    json.loads((INT4_CHECKPOINTS / "plain" / "config.json").read_text())["quantization_config"],
    {
        "producer": {"name": "modelopt", "version": "0.49"},
        "quant_algo": "FP8",
        "group_size": 128,
        "kv_cache_scheme": {"type": "float", "num_bits": 8},
        "ignore": ["lm_head"],
    },
]


@SEEDED
@given(PACKINGS, BITS, st.integers(1, 40), st.integers(1, 5), st.integers(0, 2**32))
def test_packing_loses_nothing(packing, bits, width, groups, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << bits, (width, 32 * groups), generator=generator, dtype=torch.uint8)
    affine = torch.randint(-9, 9, (groups, width, 2), generator=generator).float()
    words = reference.pack(codes, bits, packing)
    assert words.nbytes * 8 == codes.numel() * bits

    scale, offset = affine.repeat_interleave(32, 0).unbind(-1)
    values = reference.dequantize(reference.PackedWeight(words, affine, bits))
    assert torch.equal(values, codes.T * scale + offset)
    first_word = sum(int(code) << bits * n for n, code in enumerate(codes[0, : packing // bits]))
    assert int(words[0, 0]) % (1 << packing) == first_word


@SEEDED
@given(SCHEMES, st.randoms())
def test_scheme_names_come_back_in_any_letter_case(scheme, chance):
    typed = "".join(chance.choice([c.lower(), c.upper()]) for c in scheme)
    read = read_settings({"torchao_config": typed}, manager.installed().options)
    assert str(parse(read.get("torchao_config"))) == scheme


@SEEDED
@given(
    SCHEMES | st.sampled_from(list(TORCHAO_SCHEMES)),
    st.integers(0, 20),
    st.integers(0, 2),
    st.text("-0123456789٤ \n_N", max_size=2),
)
def test_a_changed_name_is_refused_or_means_what_it_says(name, place, dropped, typed):
    name = name[:place] + typed + name[place + dropped :]
    for read in (parse, parse_torchao):
        try:
            spelt = str(read(name))
        except AccelError:
            continue
        assert spelt in (name, name.replace("gemlite-", "gemlite-32-"))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@settings(SEEDED, max_examples=1000)
@given(st.sampled_from(GOOD_CONFIGS), st.data())
def test_any_damage_to_a_config_gives_a_description_or_a_clear_error(good, data):
    config = parent = {"quantization_config": copy.deepcopy(good)}
    *path, key = data.draw(st.sampled_from(list(places(config))[1:]))
    for step in path:
        parent = parent[step]
    parent[key] = data.draw(VALUES)
    files = ModelFiles(str(INT4_CHECKPOINTS), known={"config.json": config})
    try:
        # The readers themselves, since the manager would set aside one that crashes.
        for read in (modelopt.describe, torchao.describe):
            assert isinstance(read(files), Checkpoint | None)
        json.dumps(inspect.examine(files), allow_nan=False)
    except AccelError as error:
        refusal = str(error)
    else:
        return
    assert "config.json" in refusal


@SEEDED
@given(
    st.sampled_from(modelopt.ALGORITHMS),
    st.lists(st.text(min_size=1), max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from([None, 2, "\t"]),
)
def test_how_a_config_is_saved_does_not_matter(algorithm, excluded, encoding, case, indent):
    block = {case("quant_algo"): case(algorithm), case("exclude_modules"): excluded}
    text = json.dumps({case("quantization"): block}, indent=indent, ensure_ascii=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hf_quant_config.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
        checkpoint = modelopt.describe(ModelFiles(folder))
    assert (checkpoint.algorithm, checkpoint.excluded) == (algorithm, tuple(excluded))


@settings(SEEDED, max_examples=500)
@given(
    st.binary(max_size=20)
    | st.lists(
        st.sampled_from(
            [*"[]{}:,-?&*!|>#\n\t 'a1", "plugin", ": ", "<<", "!!set ", "!!int ", "2026-13-01"]
        ),
        max_size=12,
    ).map(lambda parts: "".join(parts).encode())
)
def test_any_yaml_gives_flags_or_a_clear_error(data):
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        Path(file.name).write_bytes(data)
        try:
            outcome = config_file.read(file.name)
        except AccelError as error:
            outcome = str(error)
    assert isinstance(outcome, dict) or file.name in outcome
