"""The checkpoints of tests/wna16-checkpoints, and the model that each one stands for."""

import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from sglang_accel_plugins import ModelFiles, Settings, wna16
from tests.support import fp8, models, reference

FOLDER = Path(__file__).parents[1] / "wna16-checkpoints"
NAMES = sorted(
    own.parent.name
    for own in FOLDER.glob("*/decoded.json")
    if "fp8" not in own.parent.name and "smollm2" not in own.parent.name
)


def digest(weight):
    """Adding zero turns -0 into 0."""
    return hashlib.sha256((weight.float() + 0).contiguous().numpy().tobytes()).hexdigest()


def settings(folder, **options):
    checkpoint = wna16.accel_checkpoint(ModelFiles(str(folder)))
    return Settings(("wna16",), (), tuple(options.items()), checkpoint)


def read(folder):
    return dict(wna16.accel_weights(settings(folder), (), fp8.read_tensors(folder).items()))


def as_decoded(folder, out, weights=None):
    """A 16-bit checkpoint of our decoding, where that is bit for bit the library's."""
    weights = read(folder) if weights is None else weights
    decoded = {name: own.decode() for name, own in weights.items() if not torch.is_tensor(own)}
    if (recorded := Path(folder, "decoded.json")).exists():
        assert {n: digest(own) for n, own in decoded.items()} == json.loads(recorded.read_text())
    tensors = {name: own.contiguous() for name, own in (weights | decoded).items()}
    safetensors.torch.save_file(tensors, Path(out, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(folder, "config.json").read_text())
    config.pop("quantization_config", None)
    Path(out, "config.json").write_text(json.dumps(config))
    return str(out)


def load(folder, ranks=1, **place):
    with tempfile.TemporaryDirectory() as out:
        return reference.load(as_decoded(folder, out), **place)


def copy(name, out, change=None, **config):
    """`change` maps a pattern for tensors' names to a function, or to None to remove them."""
    out = Path(shutil.copytree(FOLDER / name, out, dirs_exist_ok=True))
    (out / "decoded.json").unlink()
    for pattern, own in (change or {}).items():
        fp8.change_matching(out, pattern, own)
    content = json.loads((out / "config.json").read_text())
    content["quantization_config"] |= config
    (out / "config.json").write_text(json.dumps(content))
    return str(out)


def save(model, folder, group=32, kv_cache=False):
    """Any model's linear projections, rounded by compressed-tensors to 4 bits with zero points."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "group_size": group, "symmetric": False}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    changes = {}
    for name, weight in fp8.read_tensors(models.save(model, folder)).items():
        if re.search(r"(_proj|\.w[123])\.weight$", name):
            groups = weight.unflatten(1, (-1, group))
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
            packed = {"weight": None} | PackedQuantizationCompressor.compress(state, scheme)
            changes |= {name.removesuffix("weight") + part: own for part, own in packed.items()}
        if kv_cache and name.endswith("k_proj.weight"):
            attention = name.removesuffix("k_proj.weight")
            changes |= {f"{attention}{own}_scale": torch.tensor([0.25]) for own in "kv"}
    fp8.change_tensors(folder, changes)
    described = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": {"num_bits": 8, "type": "float"} if kv_cache else None,
    }
    return with_config(folder, described)


def with_config(folder, described):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": described}))
    return str(folder)
