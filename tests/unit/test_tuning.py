"""Ranks on one plan. The kernels are only names here: tests/gpu has real ranks and real timings."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from sglang_accel_plugins.tuning import tuner
from tests.support import ranks


@dataclass(frozen=True)
class Kernel:
    tile: int
    name = "tiled"


class OwnFavourite(tuner.Tuner):
    """Each rank's timing favours another kernel."""

    def __init__(self, shape, adopted):
        super().__init__(shape, shape, {8: [Kernel(tile) for tile in range(4)]})
        self.adopted = adopted

    def is_right(self, kernel, rows):
        return True

    def calls(self, kernel, rows):
        return []

    def tune(self):
        return {8: Kernel(dist.get_rank())}

    def adopt(self, plan):
        self.adopted[self.name] = plan[8].tile


def warm_up(device, folder):
    os.environ["SGLANG_ACCEL_CACHE_DIR"] = f"{folder}/{dist.get_rank()}"  # As on several nodes.
    torch.cuda.get_device_name = lambda: "Some GPU"
    shapes, adopted = ["a", "b", f"only {dist.get_rank()}"], {}
    shapes = shapes[:: -1 if dist.get_rank() % 2 else 1]
    tuners = [lambda shape=shape: OwnFavourite(shape, adopted) for shape in shapes]
    report = tuner.warm_up("plugin", (), tuners)
    return adopted, report["stored"]


def test_ranks_with_an_empty_cache_end_up_with_one_plan(tmp_path):
    results = ranks.run(warm_up, 4, tmp_path)
    for rank, (adopted, stored) in enumerate(results):
        assert adopted == {"a": results[0][0]["a"], "b": results[0][0]["b"], f"only {rank}": rank}
        assert stored == 3
