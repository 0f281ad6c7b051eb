"""Decoding an FP8 checkpoint, to quantize it again."""

import json

import pytest
import torch

from sglang_accel_plugins import AccelError, Checkpoint, ModelFiles
from sglang_accel_plugins.quant.formats import fp8_source
from tests.support import fp8, models, wna16

NAME, BLOCKS = "model.layers.0.mlp.up_proj.weight", Checkpoint("fp8", "FP8", details=(128, 64))
CODES = torch.randn(200, 130, generator=torch.Generator().manual_seed(0)).to(fp8.FP8)
SCALE = torch.arange(1.0, 7).view(2, 3)
SPREAD = SCALE[torch.arange(200) // 128][:, torch.arange(130) // 64]


def decoded(source, tensors):
    weights = fp8_source.read(source, tensors.items(), torch.float32, torch.device("cpu"))
    return {name: own if torch.is_tensor(own) else own.decode() for name, own in weights}


def of_folder(folder):
    return decoded(fp8_source.describe(ModelFiles(str(folder))), fp8.read_tensors(folder))


def test_as_compressed_tensors_decodes_it():
    weights = of_folder(folder := wna16.FOLDER / "compressed-fp8")
    expected = json.loads((folder / "decoded.json").read_text())
    assert {name: wna16.digest(weights[name]) for name in expected} == expected
    assert not any("scale" in name for name in weights)


@pytest.mark.parametrize("algorithm", fp8.ALGORITHMS)
def test_modelopt(tmp_path, algorithm):
    folder = fp8.save(models.llama(intermediate_size=320), tmp_path, algorithm)
    torch.testing.assert_close(of_folder(folder), fp8.load(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tensors", "factors"),
    [
        ({"_scale_inv": SCALE}, SPREAD),
        ({"_scale_inv": SCALE.exp2().to(torch.float8_e8m0fnu)}, SPREAD.exp2()),
        ({"_scale": torch.tensor(3.0)}, 3),
        ({"_scale": torch.arange(200.0)}, torch.arange(200.0)[:, None]),
    ],
)
def test_each_kind_of_scale(tensors, factors):
    given = {NAME + end: own for end, own in tensors.items()} | {NAME: CODES}
    kept = {"model.layers.0.layer_scale": SCALE, "model.layers.0.self_attn.k_scale": SCALE}
    weights = decoded(BLOCKS, given | kept | {"model.layers.0.mlp.up_proj.input_scale": SCALE})
    torch.testing.assert_close(weights, kept | {NAME: CODES.float() * factors}, rtol=0, atol=0)


def test_all_experts_in_one_tensor():
    name = "model.layers.0.mlp.experts.gate_up_proj"
    given = {
        name: torch.stack([CODES, CODES]),
        f"{name}_scale_inv": torch.stack([SCALE, 2 * SCALE]),
    }
    right = torch.stack([CODES.float() * SPREAD, CODES.float() * 2 * SPREAD])
    assert torch.equal(decoded(BLOCKS, given)[name], right)


@pytest.mark.parametrize(
    ("codes", "scale", "cause"),
    [
        (CODES, None, f"no scale for {NAME}"),
        (None, SCALE, f"{NAME} is missing"),
        (CODES.bfloat16(), SCALE, f"{NAME} is not in FP8"),
        (CODES, SCALE.T, f"{NAME}_scale_inv has the shape"),
        (CODES, -SCALE, f"{NAME}_scale_inv holds -1"),
        (CODES, SCALE / 0, f"{NAME}_scale_inv holds inf"),
        (CODES, SCALE.byte(), f"{NAME}_scale_inv is torch.uint8"),
    ],
)
def test_a_bad_tensor_is_named(codes, scale, cause):
    given = {NAME: codes, f"{NAME}_scale_inv": scale}
    with pytest.raises(AccelError, match=cause):
        decoded(BLOCKS, {name: own for name, own in given.items() if own is not None})
