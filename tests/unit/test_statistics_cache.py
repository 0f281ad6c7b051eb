"""The files that keep calibration statistics."""

import pytest
import safetensors.torch
import torch

from sglang_accel_plugins.host.calibration.cache import StatisticsCache

KEY = {"text": "tides", "rank": (0, 1)}
STATISTICS = {"reached": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "not reached": torch.empty(0)}
DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-3],
    "text": lambda data: b"not statistics",
    "renamed layer": lambda data: data.replace(b'"reached"', b'"another"'),
    "no header": lambda data: safetensors.torch.save(STATISTICS),
}


def test_replicas_all_take_the_first_ones(tmp_path):
    first, second = (StatisticsCache(tmp_path, KEY) for _ in range(2))
    assert first.get() is None
    first.share(STATISTICS)
    torch.testing.assert_close(second.share({"reached": torch.ones(2, 2)}), STATISTICS)
    torch.testing.assert_close(second.get(), STATISTICS)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_replaced(tmp_path, caplog, damage):
    cache = StatisticsCache(tmp_path, KEY)
    cache.share(STATISTICS)
    cache.path.write_bytes(damage(cache.path.read_bytes()))
    assert cache.get() is None
    assert "Ignoring" in caplog.text
    cache.share(STATISTICS)
    torch.testing.assert_close(cache.get(), STATISTICS)


def test_another_ranks_file_is_a_miss(tmp_path):
    ours, theirs = (StatisticsCache(tmp_path, KEY | {"rank": (rank, 2)}) for rank in (0, 1))
    theirs.share(STATISTICS)
    theirs.path.rename(ours.path)
    assert ours.get() is None


def test_an_unwritable_folder_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = StatisticsCache(tmp_path / "file" / "cache", KEY)
    assert cache.get() is None
    assert cache.share(STATISTICS) is STATISTICS
    assert "measures again" in caplog.text
