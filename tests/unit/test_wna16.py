"""GPTQ, AWQ, AutoRound and compressed-tensors, from a folder to a rank's layers."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from sglang_accel_plugins import (
    AccelError,
    ExpertsLayer,
    LinearLayer,
    ModelFiles,
    Routed,
    StoredMatrix,
    cli,
)
from sglang_accel_plugins import wna16 as plugin
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from tests.support import fp8, wna16

PUBLISHED = Path(__file__).parents[1] / "published-configs"
EXPECTED = json.loads((PUBLISHED / "expected.json").read_text())
CPU = torch.device("cpu")
DOWN = "model.layers.0.mlp.down_proj"


def inspect(folder, capsys):
    assert cli.main(["inspect", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", EXPECTED)
def test_published_configs(name, encoding, tmp_path, capsys):
    folder = PUBLISHED / name
    if encoding:
        block, folder = json.loads((folder / "config.json").read_text()), tmp_path / "a model"
        text = json.dumps({"model_type": "llama", "quantization_config": block}, indent=2)
        folder.mkdir()
        (folder / "config.json").write_text(text, encoding, newline="\r\n")
    facts = inspect(folder, capsys)
    assert facts.items() >= EXPECTED[name].items()
    assert facts["needs_plugin"] == ("asymmetric" in name)
    if facts["served_by"] == "wna16":
        assert shlex.split(facts["command"])[3:] == [str(folder), "--plugin", "wna16"]


@pytest.mark.parametrize(
    ("name", "module", "scheme"),
    [
        ("gptq-tinyllama-dynamic", "model.layers.0.mlp.up_proj", "W4A16-128-act-order"),
        ("gptq-tinyllama-dynamic", "model.layers.1.mlp.up_proj", "W8A16-32"),
        ("gptq-tinyllama-dynamic", "model.layers.11.mlp.up_proj", "None"),
        ("awq-qwen2-vl", "model.visual.blocks.0.attn.qkv", "None"),
        ("autoround-locate-anything", "vision_model.layers.0.fc1", "None"),
        ("autoround-locate-anything", "language_model.model.layers.0.mlp.up_proj", "W4A16-128"),
        ("ct-kimi-k2.5-int4", "model.layers.1.mlp.shared_experts.up_proj", "None"),
        ("ct-kimi-k2.5-int4", "model.layers.1.mlp.experts.0.up_proj", "W4A16-32"),
    ],
)
def test_each_module_gets_its_own_scheme(name, module, scheme):
    storage = plugin.accel_checkpoint(ModelFiles(str(PUBLISHED / name))).details.of(module)
    assert str(storage and storage.scheme) == scheme


@pytest.mark.parametrize(
    ("file", "content", "method"),
    [
        ("quantize_config.json", {"bits": 4.0, "group_size": -1}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": -1, "version": "GEMM"}, "awq"),
    ],
)
def test_an_older_checkpoint_has_a_file_of_its_own(tmp_path, capsys, file, content, method):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / file).write_text(json.dumps(content))
    facts = inspect(tmp_path, capsys)
    assert (facts["method"], facts["group_size"], facts["served_by"]) == (method, -1, "wna16")


GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("gptq", {"bits": 3}, "weights of 3 bits"),
        ("gptq", {"bits": "4"}, "bits should be a whole number"),
        ("gptq", {"bits": 4.5}, "bits should be a whole number"),
        ("gptq", {"sym": "no"}, "sym should be true or false"),
        ("gptq", {"group_size": 16}, "groups of 16"),
        ("gptq", {"group_size": None}, "has no group_size"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is int16"),
        ("gptq", {"dynamic": {"-:(": {}}}, "pattern '(' is wrong"),
        ("gptq", {"dynamic": {".*": {"bits": 2}}}, "weights of 2 bits"),
        ("awq", {"version": "GEMV"}, "version is gemv"),
        ("auto-round", {"packing_format": "gguf"}, "packing_format is gguf"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type is mx_fp"),
        ("auto-round", {"act_bits": 8}, "activations have 8 bits"),
        ("compressed", {"config_groups": {"a": GROUP}, "format": "dense"}, "format is dense"),
        ("compressed", {"config_groups": {"W8A8": ["Linear"]}}, "quantizes activations"),
        ("compressed", {"config_groups": 4}, "compressed-tensors cannot read its config"),
        ("compressed", {"transform_config": {"config_groups": {}}}, "has a transform_config"),
        ("compressed", {"kv_cache_scheme": {"num_bits": 8}}, "KV cache is not FP8"),
        ("compressed-fp8", {}, "weights are FP8"),
    ],
)
def test_what_it_cannot_serve_is_left_to_sglang(tmp_path, capsys, name, config, cause):
    facts = inspect(wna16.copy(name, tmp_path, **config), capsys)
    assert (facts["served_by"], facts["command"]) == ("sglang", None)
    assert cause in facts["not_served"]


def with_first(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("gptq", "qweight", None, "has no {}"),
        ("gptq", "qweight", lambda own: own.short(), "{} is torch.int16"),
        ("gptq", "scales", lambda own: own[:1].clone(), r"{} is .* needs floats of shape \(2, 64"),
        ("gptq", "scales", with_first(torch.inf), "{} holds NaN or infinite"),
        ("gptq", "qzeros", lambda own: own[:1].clone(), "{} is torch.int32 of shape"),
        ("gptq", "g_idx", lambda own: own.flip(0), "{} reorders the columns"),
        ("gptq-act-order", "g_idx", None, "has no {}"),
        ("gptq-act-order", "g_idx", with_first(4), "{} holds 4, and the last group is 3"),
        ("gptq-act-order", "g_idx", with_first(-1), "{} holds -1"),
        ("gptq-act-order", "g_idx", lambda own: own[1:].clone(), "{} is .* needs 128 integers"),
        ("awq", "qzeros", None, "has no {}"),
        ("awq", "qzeros", lambda own: own.T.contiguous(), "{} is torch.int32 of shape"),
        ("compressed-act-order", "weight_zero_point", None, "has no {}"),
        ("compressed", "weight_shape", lambda own: -own, "{} is .* two sizes above zero"),
        ("compressed", "weight_packed", lambda own: own[:, 1:].clone(), "{} is torch.int32 of"),
        ("compressed", "weight_scale", with_first(torch.nan), "{} holds NaN"),
    ],
)
@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_a_bad_tensor_is_named(tmp_path, name, part, change, cause, step):
    folder = wna16.copy(name, tmp_path, {f"{DOWN}.{part}": change})
    tensors = sorted(fp8.read_tensors(folder).items())[::step]
    with pytest.raises(AccelError, match=cause.format(re.escape(f"{DOWN}.{part}"))):
        dict(plugin.accel_weights(wna16.settings(folder), (), tensors))[f"{DOWN}.weight"].decode()


def test_a_config_with_other_bits_than_the_tensors(tmp_path):
    with pytest.raises(AccelError, match="where the config's W8A16-64 needs"):
        wna16.read(wna16.copy("gptq", tmp_path, bits=8))


def test_the_fixtures_have_the_traps():
    weights = wna16.read(wna16.FOLDER / "gptq-act-order")
    matrix = weights["model.layers.0.self_attn.o_proj.weight"].unpack()
    assert not matrix.zeros.all(), "no zero point of 0"
    assert (matrix.g_idx.diff() < 0).any()
    rounded = wna16.read(wna16.FOLDER / "auto-round")[f"{DOWN}.weight"]
    assert (rounded.unpack().scales < 0).any()


def loaded_linear(folder, weights, inputs, first=0, dtype=torch.float32, device=CPU, **options):
    """With these weights as its shards."""
    layer = LinearLayer("layer", inputs, tuple(own.shape[0] for own in weights), dtype, device)
    linear, start = plugin.accel_stored_linear(wna16.settings(folder, **options), layer), 0
    for weight in weights:
        rows = torch.arange(weight.shape[0])
        linear.load_encoded(StoredMatrix("", weight.shape, start + rows, rows, first), weight)
        start += len(rows)
    linear.complete()
    return linear


@pytest.mark.parametrize("name", wna16.NAMES)
def test_each_rank_holds_exactly_what_the_library_decodes(name, tmp_path):
    weights = wna16.read(folder := wna16.FOLDER / name)
    wna16.as_decoded(folder, tmp_path, weights)
    for weight in (own for own in weights.values() if not torch.is_tensor(own)):
        k = weight.shape[1]
        for inputs in {k, k // 2, 32}:
            for first in range(0, k, inputs):
                held = loaded_linear(folder, [weight], inputs, first).apply(torch.eye(inputs), None)
                assert torch.equal(held.T, weight.decode()[:, first : first + inputs])


def test_a_zero_point_is_exact_in_bf16():
    weight = wna16.read(folder := wna16.FOLDER / "gptq-v2")[f"{DOWN}.weight"]
    held = loaded_linear(folder, [weight], 128, dtype=torch.bfloat16).parts[0].weight
    matrix = weight.unpack()
    exact = (matrix.codes.float() - matrix.zeros) * matrix.scales.bfloat16().float()
    assert torch.equal(dequantize(held).T, exact.bfloat16())


@pytest.mark.parametrize(("name", "gemms"), [("gptq-act-order", 1), ("compressed-act-order", 2)])
def test_shards_share_a_gemm_if_they_share_their_order(name, gemms):
    weights = wna16.read(folder := wna16.FOLDER / name)
    pair = [weights[f"model.layers.0.mlp.{own}_proj.weight"] for own in ("gate", "up")]
    linear = loaded_linear(folder, pair, 64)
    assert len(linear.parts) == gemms
    assert torch.equal(linear.apply(torch.eye(64), None).T, torch.cat([w.decode() for w in pair]))


def test_an_update_cannot_change_the_order():
    weights = wna16.read(folder := wna16.FOLDER / "compressed-act-order")
    linear, rows = loaded_linear(folder, [weights[f"{DOWN}.weight"]], 128), torch.arange(64)
    other = weights["model.layers.1.mlp.down_proj.weight"]
    linear.load_encoded(StoredMatrix("", other.shape, rows, rows, 0), other)
    with pytest.raises(AccelError, match="cannot change the act-order"):
        linear.complete()


def loaded_experts(name, ranks=1, rank=0, dtype=torch.float32, device=CPU, **options):
    """A rank's layer, and each expert's three matrices as the rank has them."""
    found = wna16.read(folder := wna16.FOLDER / name)
    stored = {
        (expert, own): found[f"model.layers.0.mlp.experts.{expert}.{own}_proj.weight"]
        for expert in range(4)
        for own in ("gate", "up", "down")
    }
    width = stored[0, "up"].shape[0] // ranks
    layer = ExpertsLayer("", 4, 4, 2, 64, width, dtype, device, stored=tuple(stored.values()))
    experts, values = plugin.accel_experts(wna16.settings(folder, **options), layer), {}
    part = torch.arange(rank * width, (rank + 1) * width)
    for (expert, own), weight in stored.items():
        rows, first = (torch.arange(64), rank * width) if own == "down" else (part, 0)
        matrix = StoredMatrix("", weight.shape, torch.arange(len(rows)), rows, first)
        experts.load_encoded(expert, own, matrix, weight)
        values[expert, own] = weight.decode()[:, part] if own == "down" else weight.decode()[part]
    return experts, values


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1), (4, 2)])
def test_experts_with_their_own_orders_and_bits(ranks, rank):
    experts, values = loaded_experts("gptq-experts", ranks, rank)
    assert "all held as W8A16-32-act-order" in experts.note
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([[expert, -1] for expert in range(4)])
    for expert, out in enumerate(experts.apply(Routed(x, ids, torch.ones(4, 2)))):
        gate, up = (values[expert, own] @ x[expert] for own in ("gate", "up"))
        right = values[expert, "down"] @ (torch.nn.functional.silu(gate) * up)
        torch.testing.assert_close(out, right)
