"""The torch backend and the self-check on real ranks over gloo, without an engine."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.te_overlap import agreement, plan
from sglang_accel_plugins.te_overlap.collectives import Chunked
from tests.support import ranks
from tests.support.ranks import same_input, small_model, through_block, worst_row

TOKENS = (1, 3, 4, 5, 17, 64, 4095, 4096, 4097)


def errors(device, kind, in_pairs):
    group = dist.new_subgroups(2)[0] if in_pairs else None
    model, worst = small_model(device, torch.float32, kind, group), []
    for tokens in TOKENS:
        x = same_input(model, tokens)
        expected = through_block(model, None, x)
        for chunks in (2, 4):
            worst.append(worst_row(through_block(model, Chunked(model, chunks), x), expected))
    return worst


@pytest.mark.parametrize("kind", ["plain", "biased"])
@pytest.mark.parametrize("in_pairs", [False, True], ids=["4 ranks", "groups within the world"])
def test_same_as_all_reduce(kind, in_pairs):
    for worst in ranks.run(errors, 4, kind, in_pairs):
        assert all(error < 1e-5 for error in worst)


def gather_fp8(device):
    model, sent, gather = small_model(device, torch.float32, "fp8"), [], dist.all_gather_into_tensor

    def spy(whole, own, *rest, **keywords):
        sent.append(own.nbytes)
        return gather(whole, own, *rest, **keywords)

    dist.all_gather_into_tensor = spy
    x, overlap = same_input(model, 40), Chunked(model)
    for layer in model.blocks[0][::2]:
        result = overlap.gather_and_multiply(layer, x.chunk(4)[dist.get_rank()])
        assert worst_row(result.float(), layer.multiply(x).float()) < 1e-5
    return sum(sent)


def test_static_fp8_travels_as_one_byte_a_value():
    assert ranks.run(gather_fp8, 4) == [2 * 10 * ranks.HIDDEN] * 4


def plan_with(device, fault, backend):
    """Makes a plan in which the candidate with four chunks has a fault."""
    rank, original = dist.get_rank(), Chunked.multiply_and_scatter

    def faulty(candidate, layer, x):
        if candidate.chunks == 2 and fault != "all wrong":
            return original(candidate, layer, x)
        if fault == "all raise":
            raise OSError("no link")
        result = original(candidate, layer, x)
        if rank == 1 and len(x) == 65:  # One row, at one size, on one rank.
            result[0] = torch.nan if fault == "nan" else 1.01 * result[0]
        return result

    Chunked.multiply_and_scatter = faulty
    try:
        made = plan.make_plan(small_model(device, torch.float32, most_tokens=128), backend, 33)
    except AccelError as error:
        return str(error)
    return made.details, [made.choose(tokens) is None for tokens in (32, 33, 128, 129)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "it gives wrong values for o at 65 tokens (rank 1)"),
        ("nan", "it gives wrong values for o at 65 tokens (rank 1)"),
        ("all raise", "OSError: no link"),
    ],
)
def test_all_ranks_drop_a_faulty_candidate(fault, cause):
    first, second = ranks.run(plan_with, 2, fault, "torch")
    assert first == second
    details, off = first
    assert details["not_used"] == {"4 chunks": cause}
    assert set(details["tokens"].values()) == {"2 chunks"}
    assert off == [True, False, False, False]


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_no_valid_candidate_is_an_error_on_all_ranks(backend):
    for message in ranks.run(plan_with, 2, "all wrong", backend):
        assert f"--te-backend {backend} failed its self-check. 2 chunks: it gives wrong" in message


def fail_after_the_last_collective(device):
    def work():
        dist.barrier()
        if dist.get_rank() == 1:
            raise OSError("late")

    with pytest.raises(AccelError, match=r"only some ranks: OSError: late \(rank 1\)"):
        agreement.Ranks(dist.group.WORLD).attempt("It", work)
    return True


def test_ranks_that_are_out_of_step_do_not_go_on():
    assert all(ranks.run(fail_after_the_last_collective, 2))


def obstacle_on_a_slow_rank(device):
    agreement.TIMEOUT_AFTER_FAILURE = datetime.timedelta(seconds=0.1)
    time.sleep(dist.get_rank())
    return agreement.Ranks(dist.group.WORLD).ask_each(lambda: 1 / dist.get_rank() and None)


def test_obstacle_on_one_rank_is_known_to_all():
    expected = "ZeroDivisionError: division by zero (rank 0)"
    assert ranks.run(obstacle_on_a_slow_rank, 2) == [expected] * 2
