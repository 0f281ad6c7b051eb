"""Tuning results on disk."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest
import torch

from sglang_accel_plugins.kernels.wna16.gemlite import gemlite_candidates
from sglang_accel_plugins.kernels.wna16.reference import WORD_TYPES, PackedWeight
from sglang_accel_plugins.ops.wna16 import Shape
from sglang_accel_plugins.ops.wna16_candidates import candidates
from sglang_accel_plugins.ops.wna16_tuner import file_name
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.plans import read_plan, write_plan
from sglang_accel_plugins.tuning.shipped import shipped_plan

LIBRARIES = {"torch": "2.11.0", "triton": "3.6.0", "gemlite": "0.6.0"}


def weight_of(width, depth, packing=32, bits=4, group=64, dtype=torch.float16):
    size = (depth * bits // packing, width)
    words = torch.empty(size, dtype=WORD_TYPES[packing], device="meta")
    return PackedWeight(
        words, torch.empty(depth // group, width, 2, dtype=dtype, device="meta"), bits
    )


WEIGHT = weight_of(4096, 4096)
PLAN = {rows: kernels[0] for rows, kernels in candidates(WEIGHT, on_hopper=False).items()}


class Cache(TuningCache):
    """Called with a weight, as warming up calls it for that weight's bench."""

    def __init__(self, root, gpu, libraries):
        super().__init__(root / "gemlite", gpu, libraries)

    def get(self, weight):
        return super().get(
            file_name(weight), lambda plan: read_plan(plan, candidates(weight, on_hopper=False))
        )

    def put(self, weight, plan):
        return super().put(file_name(weight), write_plan(plan))


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path, "Some GPU", LIBRARIES)
    assert cache.put(WEIGHT, PLAN)
    return cache


def test_plans_are_keyed_by_gpu_libraries_and_shape(cache, tmp_path, caplog):
    assert cache.get(WEIGHT) == PLAN
    assert cache.get(weight_of(4096, 4096, group=128)) is None
    assert cache.get(weight_of(4096, 4096, dtype=torch.bfloat16)) is None
    assert Cache(tmp_path, "Another GPU", LIBRARIES).get(WEIGHT) is None
    assert Cache(tmp_path, "Some GPU", LIBRARIES | {"triton": "3.8.0"}).get(WEIGHT) is None
    assert not caplog.text


def test_format_1_still_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("cache-format-1"), tmp_path, dirs_exist_ok=True)
    [file] = (tmp_path / "gemlite").rglob("*.json")
    offered = {
        rows: own + gemlite_candidates(rows) for rows, own in candidates(WEIGHT, False).items()
    }
    cache = TuningCache(tmp_path / "gemlite", "NVIDIA H200", LIBRARIES)
    plan = cache.get(file_name(WEIGHT), lambda stored: read_plan(stored, offered))
    assert write_plan(plan) == json.loads(file.read_text())["plan"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: b"", "Expecting value"),
        (lambda text: text[:-9], "line"),
        (lambda text: b"\xff\x00\x80" * 9, "decode"),
        (lambda text: b"[" * 9_999, "nests deeper than 32"),
        (lambda text: text + b" " * 99_999, "larger than 64 KiB"),
        (lambda text: b"[]", "not a JSON object"),
        (lambda text: text.replace(b'"format": 1', b'"format": 2'), "its 'format' is not 1"),
        (lambda text: text.replace(b"Some GPU", b"Other GPU"), "its 'gpu' is not"),
        (lambda text: text.replace(b'"plan"', b'"nalp"'), "holds no plan"),
        (lambda text: text.replace(b"fused 16 128", b"fused 16 127"), "no usable kernel for 16"),
    ],
)
def test_damaged_or_foreign_file_costs_a_warning(cache, caplog, damage, cause):
    [file] = cache.folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get(WEIGHT) is None
    assert str(file) in caplog.text
    assert cause in caplog.text
    assert cache.put(WEIGHT, PLAN)
    assert cache.get(WEIGHT) == PLAN


def test_kernel_that_does_not_fit_the_shape_is_refused():
    with pytest.raises(ValueError, match="no usable kernel"):
        read_plan(write_plan(PLAN), candidates(weight_of(4096, 4160), on_hopper=False))


def test_unwritable_cache_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert not Cache(tmp_path / "file", "Some GPU", LIBRARIES).put(WEIGHT, PLAN)
    assert "the next start tunes again" in caplog.text


def test_ranks_write_and_read_at_once(cache):
    def rank(_):
        return all(cache.put(WEIGHT, PLAN) and cache.get(WEIGHT) == PLAN for _ in range(40))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(rank, range(8)))
    assert len(list(cache.folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("name", "gpu"), [("h100", "NVIDIA H100 80GB HBM3"), ("h200", "NVIDIA H200")]
)
def test_shipped_table(name, gpu):
    def shipped(gpu, weight):
        return shipped_plan(gpu, Shape.of(weight), candidates(weight, on_hopper=True))

    file = resources.files("sglang_accel_plugins.tuning") / "tables" / f"{name}.json"
    table = json.loads(file.read_text())
    assert table["gpu"] == gpu
    assert "28672x4096-32-4-64-gated-prefill" in table["plans"]
    for shape, plan in table["plans"].items():
        weight = weight_of(*map(int, shape.replace("x", "-").split("-")[:5]))
        scales = torch.empty(0) if "prefill" in shape else None
        weight = replace(weight, gated="gated" in shape, fp8_scales=scales)
        assert write_plan(shipped(gpu, weight)) == plan
        assert write_plan(shipped(gpu, replace(weight, kind="centered"))) == plan
    assert shipped(gpu, weight_of(48, 64)) is None
    assert shipped("NVIDIA A100-SXM4-80GB", WEIGHT) is None
