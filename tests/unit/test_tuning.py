"""How plans are chosen. Kernels and times are made up here: tests/gpu has real ones."""

import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.tuning import planning
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.tuner import NotAtThisSize, Tuner
from sglang_accel_plugins.utils import environment
from tests.support import ranks


@dataclass(frozen=True)
class Tile:
    size: int
    name = "tile"


class MadeUp(Tuner):
    """A tile is the faster the nearer its size is to `best`, which by default is M."""

    kinds = (Tile,)

    def __init__(self, name="shape", outcomes=None, best=None):
        super().__init__(name, name, {m: [*map(Tile, (99, 2, 8, 24, 32))] for m in (8, 32)})
        self.outcomes, self.best, self.ran = outcomes or {}, best, []

    def fits(self, kernel, m):
        return kernel.size < 99

    def is_right(self, kernel, m):
        self.ran.append((kernel.size, m))
        outcome = self.outcomes.get((kernel.size, m), self.outcomes.get(kernel.size, True))
        if not isinstance(outcome, bool):
            raise outcome
        return outcome

    def compilations(self, kernel):
        return {}

    def calls(self, kernel, m):
        raise AssertionError("there is nothing to time")

    def times(self, kernels, m, rounds):
        return {kernel: [abs(kernel.size - (self.best or m))] * rounds for kernel in kernels}

    def adopt(self, plan):
        self.plan = {m: kernel.size for m, kernel in plan.items()}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the plan that serves, and whether it was tuned."""
    monkeypatch.setenv(environment.CACHE_DIR, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")

    def run(tuner=None, cached=None, tunes=True):
        monkeypatch.setenv(environment.TUNE, str(int(tunes)))
        tuner = tuner or MadeUp()
        if cached:
            assert TuningCache(tmp_path / "plugin", "Some GPU", {}).put("shape", cached)
        report = planning.make_plans("plugin", (), [lambda: tuner])
        return tuner.plan, report["tuned"] == 1

    return run


def test_a_start_takes_the_first_right_candidate_and_stores_nothing(start, tmp_path, caplog):
    (tuner := MadeUp()).times = None
    assert start(tuner, tunes=False) == ({32: 2}, False)
    assert start(MadeUp(outcomes={(2, 32): NotAtThisSize}), tunes=False) == ({8: 2, 32: 8}, False)
    assert start(MadeUp(outcomes={2: False}), tunes=False) == ({32: 8}, False)
    assert "Not using 'tile 2'" in caplog.text
    assert not list(tmp_path.iterdir())


def test_the_fastest_kernel_that_fits_is_stored_and_used_again(start):
    assert start(MadeUp(best=90)) == ({8: 32, 32: 32}, True)
    assert start() == start(tunes=False) == ({8: 32, 32: 32}, False)


def test_retuning_ignores_what_is_stored(start, monkeypatch):
    start(MadeUp(best=90))
    monkeypatch.setenv(environment.RETUNE, "1")
    assert start(tunes=False) == ({8: 8, 32: 32}, True)


@pytest.mark.parametrize(
    ("outcome", "cause"), [(False, "differs from the reference"), (MemoryError("full"), "full")]
)
def test_a_kernel_that_fails_once_is_never_chosen(start, caplog, outcome, cause):
    assert start(MadeUp(outcomes={(32, 8): outcome})) == ({8: 8, 32: 24}, True)
    assert "Not using 'tile 32'" in caplog.text
    assert cause in caplog.text


def test_a_size_that_a_library_lacks_bars_the_kernel_only_there(start):
    lacking = dict.fromkeys([(32, 8), (32, 9)], NotAtThisSize)
    assert start(MadeUp(outcomes=lacking, best=32)) == ({8: 24, 32: 32}, True)


@pytest.mark.parametrize("tunes", [False, True])
def test_no_right_kernel_stops_start_up(start, tunes):
    with pytest.raises(AccelError, match="No kernel multiplies shape correctly at 8 tokens"):
        start(MadeUp(outcomes=dict.fromkeys((2, 8, 24, 32), False)), tunes=tunes)
    with pytest.raises(AccelError, match="wrong at other token counts"):
        start(MadeUp(outcomes={(32, 9): False, (2, 9): False}), tunes=tunes)


def test_a_stored_plan_needs_no_candidate_and_is_checked_at_every_edge(start):
    tuner = MadeUp()
    assert start(tuner, cached={"50": "tile 7", "3": "tile 5"}) == ({3: 5, 50: 7}, False)
    assert tuner.ran == [(5, 1), (5, 3), (7, 4), (7, 8), (7, 9), (7, 32), (7, 33), (7, 50)]


@pytest.mark.parametrize("bad", ["tile 7", "tile 100", "tile", "other 2"])
def test_a_bad_stored_plan_is_a_miss(start, bad):
    wrong, plan = {7: False}, {"32": bad}
    assert start(MadeUp(outcomes=wrong), plan, tunes=False) == ({32: 2}, False)
    assert start(MadeUp(outcomes=wrong), plan) == ({8: 8, 32: 32}, True)


def on_a_rank(device, folder):
    """Each rank's timing favours another kernel."""
    rank = dist.get_rank()
    os.environ[environment.CACHE_DIR] = f"{folder}/{rank}"  # As on several nodes.
    os.environ[environment.TUNE] = "1"
    torch.cuda.get_device_name = lambda: "Some GPU"
    shapes = ["a", "b", f"only {rank}"][:: -1 if rank % 2 else 1]
    tuners = [MadeUp(shape, best=(2, 8, 24, 32)[rank]) for shape in shapes]
    report = planning.make_plans("plugin", (), [lambda t=tuner: t for tuner in tuners])
    return {tuner.name: tuner.plan[8] for tuner in tuners}, report["stored"]


def test_ranks_with_an_empty_cache_end_up_with_one_plan(tmp_path):
    results = ranks.run(on_a_rank, 4, tmp_path)
    shared = {shape: results[0][0][shape] for shape in "ab"}
    for rank, (adopted, stored) in enumerate(results):
        assert adopted == shared | {f"only {rank}": (2, 8, 24, 32)[rank]}
        assert stored == 3
