"""Plans on disk: the tuning cache."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sglang_accel_plugins.kernels.wna16.reference import WORD_TYPES, PackedWeight
from sglang_accel_plugins.ops import w8a8, wna16_candidates
from sglang_accel_plugins.ops.w8a8_tuner import W8a8Tuner
from sglang_accel_plugins.ops.wna16_tuner import Wna16Tuner
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.plans import pick, read_plan, write_plan
from tests.support.every_kernel import L40S

LIBRARIES = {"torch": "2.11.0", "triton": "3.6.0", "gemlite": "0.6.0"}
FORMAT_1 = Path(__file__).with_name("cache-format-1")


def tuner_of(n, k, packing=32, bits=4, group=64, dtype=torch.float16, **rest):
    words = torch.empty((k * bits // packing, n), dtype=WORD_TYPES[packing], device="meta")
    affine = torch.empty(k // group, n, 2, dtype=dtype, device="meta")
    return Wna16Tuner(PackedWeight(words, affine, bits, **rest), L40S)


TUNER = tuner_of(4096, 4096)
PLAN = {m: kernels[0] for m, kernels in TUNER.candidates.items()}


class Cache(TuningCache):
    """Called with a tuner, as start-up calls it."""

    def get(self, tuner):
        return super().get(tuner.file, tuner.read)

    def put(self, tuner, plan):
        return super().put(tuner.file, write_plan(plan))


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path, "Some GPU", LIBRARIES)
    assert cache.put(TUNER, PLAN)
    return cache


@pytest.fixture
def other_candidates(monkeypatch):
    """As a later version may have them: other ranges, and none of today's tiles."""
    monkeypatch.setattr(wna16_candidates, "EDGES", (4, 100))
    monkeypatch.setattr(wna16_candidates, "_MMA_TILES", {16: [(32, 32, 1, 2)]})


def stored_in(plugin):
    [file] = (FORMAT_1 / plugin).rglob("*.json")
    return json.loads(file.read_text())


def test_plans_are_keyed_by_gpu_libraries_and_shape(cache, tmp_path, caplog):
    assert cache.get(TUNER) == PLAN
    assert cache.get(tuner_of(4096, 4096, group=128)) is None
    assert cache.get(tuner_of(4096, 4096, dtype=torch.bfloat16)) is None
    assert Cache(tmp_path, "Another GPU", LIBRARIES).get(TUNER) is None
    assert Cache(tmp_path, "Some GPU", LIBRARIES | {"triton": "3.8.0"}).get(TUNER) is None
    assert not caplog.text


@pytest.mark.usefixtures("other_candidates")
@pytest.mark.parametrize(
    ("plugin", "shape"),
    [
        ("gemlite", {"n": 4096}),
        ("torchao", {"n": 6144, "dtype": torch.bfloat16, "kind": "centered"}),
    ],
)
def test_format_1_opens_whatever_the_candidates(plugin, shape):
    stored = stored_in(plugin)
    cache = Cache(FORMAT_1 / plugin, stored["gpu"], stored["libraries"])
    plan = cache.get(tuner_of(k=4096, **shape))
    assert write_plan(plan) == stored["plan"]
    assert [pick(plan, m).name for m in (8, 2049, 1 << 20)] == ["fused", "unpack", "unpack"]


def test_format_1_of_8_bit_weights_opens():
    stored = stored_in("modelopt-fp8")
    shape = w8a8.Shape(28672, 4096, 14336, 4096, "gated", torch.bfloat16)
    cache = TuningCache(FORMAT_1 / "modelopt-fp8", stored["gpu"], stored["libraries"])
    plan = cache.get(str(shape), lambda plan: read_plan(plan, W8a8Tuner.kinds))
    assert write_plan(plan) == stored["plan"]


def replaced(old, new):
    return lambda text: text.replace(old, new)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: b"", "Expecting value"),
        (lambda text: text[:-9], "line"),
        (lambda text: b"\xff\x00\x80" * 9, "decode"),
        (lambda text: b"[" * 9_999, "nests deeper than 32"),
        (lambda text: text + b" " * 99_999, "larger than 64 KiB"),
        (lambda text: b"[]", "not a JSON object"),
        (replaced(b'"format": 1', b'"format": 2'), "its 'format' is not 1"),
        (replaced(b"Some GPU", b"Other GPU"), "its 'gpu' is not"),
        (replaced(b'"plan"', b'"nalp"'), "holds no plan"),
        (replaced(b'"16"', b'"many"'), "no known kernel for 'many'"),
        (replaced(b"fused 16 ", b"few-rows 16 "), "no known kernel for '16'"),
        (replaced(b"fused 16 128", b"fused 16"), "no known kernel for '16'"),
        (replaced(b"fused 16 128", b"fused 16 0"), "no known kernel for '16'"),
        (replaced(b'"unpack 32 128 2"', b"null"), "no known kernel for '288'"),
        (replaced(b"fused 16 128 128", b"fused 16 128 96"), "does not fit 4096x4096"),
        (replaced(b"fused 16 128 128 4 3", b"hopper 16 64 128 4 1 1"), "does not fit"),
        (replaced(b"fused 16 128 128 4 3", b"cluster 16 64 96 4 2"), "does not fit"),
        # The last kernel has to take any number of tokens.
        (
            replaced(b'"4097": "unpack 32 128 2"', b'"4097": "fused 64 128 128 4 3 1"'),
            "does not fit",
        ),
    ],
)
def test_damaged_or_foreign_file_costs_a_warning(cache, caplog, damage, cause):
    [file] = cache.folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get(TUNER) is None
    assert str(file) in caplog.text
    assert cause in caplog.text
    assert cache.put(TUNER, PLAN)
    assert cache.get(TUNER) == PLAN


def test_unwritable_cache_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert not Cache(tmp_path / "file", "Some GPU", LIBRARIES).put(TUNER, PLAN)
    assert "the next start goes without it" in caplog.text


def test_ranks_write_and_read_at_once(cache):
    def rank(_):
        return all(cache.put(TUNER, PLAN) and cache.get(TUNER) == PLAN for _ in range(40))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(rank, range(8)))
    assert len(list(cache.folder.iterdir())) == 1
