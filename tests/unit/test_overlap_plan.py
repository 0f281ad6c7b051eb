"""Sizes, padding and the choice among overlap candidates. None needs TE or several ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from sglang_accel_plugins import ParallelLinear, ParallelModel, StaticFp8
from sglang_accel_plugins.kernels.layout import pad_rows
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.te_overlap import buckets
from sglang_accel_plugins.te_overlap.collectives import Chunked
from sglang_accel_plugins.te_overlap.plan import Plan, fastest
from sglang_accel_plugins.te_overlap.userbuffers import Userbuffers, multicast_obstacle


def model(dtype=torch.bfloat16, ranks=4, **changes):
    block = [
        ParallelLinear("", gathers, 128, None, weight=torch.empty(128, 128))
        for gathers in (True, False, True, False)
    ]
    block = [replace(layer, **changes) for layer in block]
    group = SimpleNamespace(size=lambda: ranks)
    return ParallelModel("", [block], dtype, torch.device("cuda"), 4096, group, group, None)


def test_default_sizes():
    assert buckets.sizes(1024, 8192, 4) == [1024, 1536, 2048, 3072, 4096, 6144, 8192]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("min_tokens", "max_tokens"), [(1, 1), (1, 131072), (1000, 5000), (4096, 4096)]
)
def test_each_count_has_one_size(ranks, min_tokens, max_tokens):
    sizes = buckets.sizes(min_tokens, max_tokens, ranks)
    assert 3 * len(sizes) <= 31
    assert all(size % (16 * ranks) == 0 for size in sizes)
    spans = buckets.spans(sizes, min_tokens)
    covered = [tokens for first, last in spans for tokens in range(first, last + 1)]
    assert covered == list(range(min_tokens, sizes[-1] + 1))
    assert max_tokens <= sizes[-1] < max_tokens + 16 * ranks
    for first, last in spans:
        assert buckets.find(sizes, first) == buckets.find(sizes, last) == last
    assert all(last <= 1.5 * first + 16 * ranks for first, last in spans[1:])


def test_counts_around_a_buffer_of_4096():
    te, chunked = Userbuffers(model(), [4096]), Chunked(model())
    plan = Plan(model(), {(1, 4096): te}, chunked, {})
    assert [plan.choose(n).padded(n) for n in (1, 4095, 4096, 4097)] == [4096, 4096, 4096, 4100]
    assert Plan(model(), {(2, 4096): te}, None, {}).choose(1) is None
    assert Plan(model(), {(2, 4096): te}, None, {}).choose(4097) is None
    assert plan.details["te_buffer_bytes"] == 2 * 4096 * 128 * 2
    assert (plan.backend, plan.details["te_layers"]) == ("te+torch", 4)


def test_plan_that_is_off_everywhere_counts_no_layer():
    plan = Plan(model(), {(1, 64): None}, None, {})
    assert (plan.backend, plan.layers) == ("none", 0)
    assert plan.details["tokens"] == {"1-64": "off", "more": "off"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_padding_is_zero(dtype):
    x = torch.ones(5, 8).to(dtype)[:, :4]
    for rows in (5, 8):
        padded = pad_rows(x, rows)
        assert padded.is_contiguous()
        assert padded.float().sum(1).tolist() == [4] * 5 + [0] * (rows - 5)


def test_fastest():
    assert fastest({"a": [2, 2], "b": [1, 2], None: [3, 3]}) == "b"
    assert fastest({"a": [2, 2], "padded": [3.1, 0.1], None: [3, 3]}) == "a"
    assert fastest({"a": [3, 3], None: [3, 3]}) is None
    assert fastest({"a": [9, 9], "b": [8, 9]}) == "b"


def test_layers_that_te_serves():
    def served(dtype=torch.bfloat16, **changes):
        whole = model(dtype, **changes)
        return [Userbuffers(whole, [64]).serves(layer) for layer in whole.blocks[0][:2]]

    fp8 = StaticFp8(torch.empty(128, 128), torch.ones(1), torch.ones(1), None)
    assert served() == served(weight=None, fp8=fp8) == served(biased=True) == [True, True]
    assert served(torch.float16) == [True, False]  # TE would add fp16 outputs as bf16.
    assert served(weight=None) == served(weight=torch.empty(128, 100)) == [False, False]


def test_obstacles_say_what_to_set(monkeypatch):
    assert "modelopt-fp8" in Userbuffers(model(weight=None), [64]).obstacle()
    assert "--tp 2, 4 or 8" in Userbuffers(model(ranks=3), [96]).obstacle()
    assert "--chunked-prefill-size" in Userbuffers(model(), [2**23]).obstacle()
    monkeypatch.delenv("UB_SKIPMC", raising=False)
    assert multicast_obstacle(True) is None
    assert "set UB_SKIPMC=1" in multicast_obstacle(False)
    monkeypatch.setenv("UB_SKIPMC", "1")
    assert multicast_obstacle(False) is None
