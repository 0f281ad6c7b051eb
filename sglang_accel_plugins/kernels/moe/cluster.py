"""The experts of a few tokens on Hopper, in CUDA C++: experts.cu."""

import ctypes
from dataclasses import replace

import torch

from sglang_accel_plugins.expert_types import ExpertActivation
from sglang_accel_plugins.kernels.cluster import heuristic
from sglang_accel_plugins.kernels.cluster.tile import address
from sglang_accel_plugins.kernels.moe.reference import Projection
from sglang_accel_plugins.kernels.wna16.cluster import PackedTile
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight

MAX_TOKENS = 8
_MAX_TOP_K = 32  # A lane holds the routing weight of one choice.


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("results", "ids", "routing")),
        ("factor", ctypes.c_float),
        *((name, ctypes.c_uint) for name in ("experts", "top_k", "steps")),
    )


def _weight(projection: Projection) -> PackedWeight:
    return replace(projection.weight, gated=projection.activation is not None)


class Cluster(PackedTile):
    kernel = ("experts_cluster_gemm", "experts.cu")

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, projection: Projection) -> torch.Tensor:
        """Gate and up give a row for each slot. Down gives the sum of those for each token."""
        weight, (tokens, top_k) = _weight(projection), ids.shape
        out, steps = (
            weight.new_result(ids.numel() if weight.gated else tokens),
            self.steps(weight.k),
        )
        tensors = map(address, (out, ids, projection.routing))
        output = _Output(*tensors, projection.scale, len(weight.words), top_k, steps)
        problem = (len(out), weight.n, steps if weight.gated else top_k * steps)
        self.launch(self.operands(weight), self.maps(weight), x, output, problem)
        return out


def _serves(gate_up: Projection, down: Projection, top_k: int) -> bool:
    """It has the usual experts' epilogue: SiLU-and-multiply, and the routing weights last."""
    extras = (gate_up.bias, down.bias, gate_up.routing, gate_up.weight.order, down.weight.order)
    return (
        gate_up.activation == ExpertActivation()
        and all(each is None for each in extras)
        and top_k <= _MAX_TOP_K
    )


def _tiles(projection: Projection, rows: int, sms: int) -> list[Cluster]:
    """For a result of so many rows, best first."""
    weight = _weight(projection)
    offered = heuristic.on_mma(Cluster, 1, weight.n, weight.k, weight.bits, sms // rows)
    return [tile for tile in offered if tile.fits(weight, rows)]


_CHOSEN: dict[object, list[Cluster]] = {}


def choose(gate_up: Projection, down: Projection, ids: torch.Tensor, sms: int) -> list[Cluster]:
    """A tile for each projection, or none if these are not experts for this kernel."""
    (tokens, top_k), weights = ids.shape, (gate_up.weight, down.weight)
    if tokens > MAX_TOKENS or not _serves(gate_up, down, top_k):
        return []
    key = (tokens, top_k, sms, *((w.n, w.k, w.bits, w.group) for w in weights))
    if key not in _CHOSEN:
        both = _tiles(gate_up, tokens * top_k, sms)[:1] + _tiles(down, tokens, sms)[:1]
        _CHOSEN[key] = both if len(both) == 2 else []
    return _CHOSEN[key]
