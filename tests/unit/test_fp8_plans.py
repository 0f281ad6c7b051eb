"""modelopt-fp8's tuning results on disk. test_store.py covers damaged and unwritable files."""

import functools
import json
from pathlib import Path

import pytest
import torch

from sglang_accel_plugins.ops.w8a8_candidates import Shape, candidates
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.plans import read_plan, write_plan

ROOT = Path(__file__).with_name("cache-format-1") / "modelopt-fp8"
SHAPE = Shape(28672, 4096, 14336, 4096, "gated", torch.bfloat16)


def stored_plan():
    [file] = ROOT.rglob("*.json")
    return json.loads(file.read_text())["plan"]


def test_format_1_still_opens():
    cache = TuningCache(ROOT, "NVIDIA H200", {"torch": "2.11.0", "triton": "3.6.0"})
    plan = cache.get(str(SHAPE), functools.partial(read_plan, candidates=candidates(SHAPE.form)))
    assert write_plan(plan) == stored_plan()


@pytest.mark.parametrize("kernel", ["unpack", "few-rows 16 64 256 4 6 99", None, ["torch"]])
def test_only_a_kernel_that_tuning_offers_is_read(kernel):
    with pytest.raises(ValueError, match="no usable kernel for 16 rows"):
        read_plan(stored_plan() | {"16": kernel}, candidates(SHAPE.form))
