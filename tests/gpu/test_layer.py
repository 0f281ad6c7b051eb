"""A warmed-up layer, used in the ways that the host uses it."""

import logging

import pytest
import torch

from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.ops.wna16 import PLANS
from tests.support.every_kernel import forbid_compiling, ours
from tests.support.layers import packed_linear, relative_error, warm_up

pytestmark = pytest.mark.gpu
EPS = torch.finfo(torch.float16).eps


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ACCEL_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def linear(cache):
    linear, _ = packed_linear("gemlite-4-64", 1000, 1000, torch.float16, "cuda")
    assert warm_up([linear])["tuned"] == 0
    return linear


def random(*size):
    return torch.randn(*size, dtype=torch.float16, device="cuda")


def expected(linear, x, bias=0):
    return x.double() @ dequantize(linear.weight)[:1000, :1000].double() + bias


def test_no_row_count_compiles_after_warm_up(linear, monkeypatch):
    forbid_compiling(monkeypatch)
    for rows in [*range(1, 140), *range(141, 5000, 37)]:
        x, bias = random(rows, 1000), random(1000)
        assert relative_error(linear.apply(x, bias), expected(linear, x, bias)) < EPS, rows
    with pytest.raises(pytest.fail.Exception, match="compiled after warm-up"):
        warm_up([packed_linear("gemlite-8-512", 16, 1024, torch.float16, "cuda")[0]])


def test_a_start_neither_tunes_nor_stores(linear, cache):
    assert set(warm_up([linear])["kernel"].split("+")) >= ours("unpack")
    assert not list(cache.rglob("*.json"))


def test_empty_strided_and_misaligned_input():
    linear, _ = packed_linear("gemlite-4-64", 256, 256, torch.float16, "cuda")
    warm_up([linear])
    assert linear.apply(random(0, 256), None).shape == (0, 256)
    for x in (random(5, 512)[:, ::2], random(2, 3, 256), random(257)[1:], random(256, 7).T):
        right = x.double() @ dequantize(linear.weight).double()
        assert relative_error(linear.apply(x, None), right) < EPS
    with pytest.raises(ValueError, match="float32"):
        linear.apply(random(1, 256).float(), None)


def test_graph_replay_and_torch_compile(linear):
    compiled = torch.compile(lambda x: linear.apply(x * 2, None), fullgraph=True, dynamic=True)
    for rows in (2, 20, 40, 90, 150, 280, 600):
        x = random(rows, 1000)
        compiled(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = compiled(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert relative_error(out, expected(linear, x * 2)) < EPS


def test_only_a_damaged_cache_tunes_again(linear, cache, caplog, monkeypatch):
    monkeypatch.setenv("SGLANG_ACCEL_TUNE", "1")
    assert warm_up([linear])["tuned"] == 1
    plans = dict(PLANS)
    assert warm_up([linear])["tuned"] == 0
    assert plans == PLANS
    [file] = cache.rglob("*.json")
    file.write_text(file.read_text()[:-20])
    with caplog.at_level(logging.WARNING):
        assert warm_up([linear])["tuned"] == 1
    assert str(file) in caplog.text
    assert warm_up([linear])["tuned"] == 0


def test_unwritable_cache_still_serves(linear, cache, monkeypatch, caplog):
    (cache / "file").touch()
    monkeypatch.setenv("SGLANG_ACCEL_CACHE_DIR", str(cache / "file"))
    monkeypatch.setenv("SGLANG_ACCEL_TUNE", "1")
    report = warm_up([linear])
    assert (report["tuned"], report["stored"]) == (1, 0)
    assert "Cannot store" in caplog.text
