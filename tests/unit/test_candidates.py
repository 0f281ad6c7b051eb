"""The heuristic, and the cluster GEMMs that it chooses. NVRTC compiles those without a GPU."""

import itertools
import re

import pytest
import torch

from sglang_accel_plugins.kernels.cluster import nvrtc
from sglang_accel_plugins.kernels.moe import cluster as for_experts
from sglang_accel_plugins.kernels.moe.reference import ExpertActivation, Projection
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm
from sglang_accel_plugins.kernels.wna16.hopper import Hopper
from sglang_accel_plugins.kernels.wna16.reference import WORD_TYPES, PackedWeight
from sglang_accel_plugins.ops import w8a8_candidates
from sglang_accel_plugins.ops.wna16_candidates import EDGES, candidates
from sglang_accel_plugins.tuning.plans import read_plan, spell, write_plan
from tests.support.every_kernel import H200, L40S

H100_PCIE, MIG_SLICE = H200._replace(sms=114), H200._replace(sms=16)
LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def packed(n, k, bits=4, group=64, dtype=torch.bfloat16, packing=32, experts=(), **rest):
    words = torch.empty(*experts, k * bits // packing, n, dtype=WORD_TYPES[packing], device="meta")
    affine = torch.empty(*experts, k // (group or k), n, 2, dtype=dtype, device="meta")
    return PackedWeight(words, affine, bits, **rest)


def in_bytes(n, k, codes=FP8, gated=False):
    one, tensor = torch.ones(1, 1), torch.empty(n, k, dtype=codes, device="meta")
    weight = ByteWeight(tensor, one, n, k)
    return Gemm(tensor[:1], one, weight, None, torch.bfloat16, one if gated else None)


def chosen(weight, gpu=H200):
    return {m: kernels[0] for m, kernels in candidates(weight, gpu).items()}


@pytest.mark.parametrize("gpu", [H200, MIG_SLICE, L40S], ids=str)
@pytest.mark.parametrize("shape", [(16, 32), (32, 160), (200_000, 16384)], ids=str)
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, None)])
def test_every_shape_gets_a_plan_for_its_gpu_that_can_be_stored(shape, gpu, bits, group):
    plan = chosen(packed(*shape, bits, group), gpu)
    assert {plan[m].name for m in EDGES if m <= 256} == {"cluster" if gpu.is_hopper else "fused"}
    assert plan[EDGES[-1]].name == "unpack"
    assert read_plan(write_plan(plan), set(map(type, plan.values()))) == plan


@pytest.mark.parametrize("weight", [packed(512, 960, packing=8), packed(512, 960, group=96)])
def test_weights_that_the_cluster_gemm_cannot_read_get_the_general_kernel(weight):
    assert chosen(weight)[1].name == "fused"


@pytest.mark.parametrize("gpu", [H200, H100_PCIE, H200._replace(sms=60)], ids=str)
@pytest.mark.parametrize(("n", "k"), LLAMA_3_8B[:2] + LLAMA_3_8B[3:])
def test_decoding_fills_most_sms_in_one_wave(n, k, gpu):
    plan = chosen(packed(n, k), gpu)
    for m in (1, 16, 32):
        down, across = plan[m].tiles(m, n)
        assert gpu.sms / 2 < down * across * plan[m].split_k <= gpu.sms, spell(plan[m])


def test_no_gluon_tile_reads_past_the_last_token():
    """That is slow in 16 bits, and in FP8 there are no scales for such tokens."""
    offered = candidates(packed(6144, 4096), H200)
    tiles = [(below, k) for below, most in itertools.pairwise(offered) for k in offered[most]]
    assert {max(k.boxes) <= below + 1 for below, k in tiles if isinstance(k, Hopper)} == {True}


def assert_compiles_well(tile, operand):
    """ptxas spills, or adds a wait after each `wgmma`, with no more than a line in its log."""
    program = tile.program(tile.operands(operand))
    log = nvrtc.build(program.source).log
    assert f"Used {program.registers} registers" in log, log
    assert not re.search(r"[1-9]\d* bytes spill|serializ|ignored", log), (tile, log)


@pytest.mark.parametrize(
    "weight",
    [
        packed(28672, 4096, gated=True),
        packed(6144, 4096, group=128, dtype=torch.float16, kind="zero"),
        packed(4096, 14336, group=32, kind="centered", activations="fp8"),
        packed(128256, 4096, 8, None, kind="centered"),
        packed(4096, 4096, 8, None, kind="fp8"),
    ],
    ids=lambda weight: f"{weight.n}-{weight.bits}-{weight.kind}",
)
def test_the_chosen_tiles_compile_well(weight):
    plan = chosen(weight)
    for m in plan.keys() & {1, 16, 32, 128, 288, 1024}:
        assert_compiles_well(plan[m], weight)


@pytest.mark.parametrize(("codes", "gated"), [(FP8, False), (FP8, True), (torch.int8, False)])
def test_the_chosen_tiles_for_8_bit_activations_compile_well(codes, gated):
    call = in_bytes(28672, 4096, codes, gated)
    offered = w8a8_candidates.candidates(call, H200)
    for m in (1, 128):
        assert_compiles_well(offered[m][0], call)
    assert offered[1024][0].name == ("gated" if codes == FP8 else "cluster")
    elsewhere = w8a8_candidates.candidates(call, L40S).values()
    assert "cluster" not in {kernel.name for kernels in elsewhere for kernel in kernels}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_chosen_tiles_for_block_scales_compile_well(dtype):
    weight = in_bytes(6144, 4096).weight._replace(row_group=128, column_group=128)
    call = Gemm(torch.empty(1, 4096, dtype=dtype, device="meta"), None, weight, None, dtype)
    offered = w8a8_candidates.candidates(call, H200)
    for m in (1, 256):
        assert_compiles_well(offered[m][0], call)
    assert offered[1024][0].name == "unpack"
    halves = call._replace(weight=weight._replace(column_group=64))
    assert w8a8_candidates.candidates(halves, H200)[1][0].name == "few-rows"


@pytest.mark.parametrize(("hidden", "width", "top_k"), [(2048, 768, 8), (4096, 14336, 2)])
def test_the_chosen_tiles_for_experts_compile_well(hidden, width, top_k):
    weights = packed(2 * width, hidden, experts=[8], gated=True), packed(hidden, width, experts=[8])
    both = Projection(weights[0], activation=ExpertActivation()), Projection(weights[1])
    ids = torch.zeros(1, top_k)
    for tile, weight in zip(for_experts.choose(*both, ids, H200.sms), weights, strict=True):
        assert_compiles_well(tile, weight)
    assert not for_experts.choose(both[0], both[1]._replace(bias=ids), ids, H200.sms)
