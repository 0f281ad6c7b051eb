"""Each overlap candidate on CUDA: on two ranks that share one GPU, and on several GPUs."""

import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.te_overlap import buckets, plan
from sglang_accel_plugins.te_overlap.install import te_problems
from sglang_accel_plugins.te_overlap.userbuffers import Userbuffers
from tests.support import one_gpu, ranks
from tests.support.ranks import same_input, small_model, through_block, worst_row

GPUS = max((count for count in (4, 8) if count <= torch.cuda.device_count()), default=2)
places = pytest.mark.parametrize(
    ("backend", "count"),
    [
        pytest.param("gloo", 2, marks=pytest.mark.gpu, id="one GPU"),
        pytest.param("nccl", GPUS, marks=pytest.mark.gpus, id="several GPUs"),
    ],
)
LABELS = ("4 chunks", "symmetric memory", "te")


@pytest.fixture
def te(monkeypatch):
    if te_problems():
        pytest.skip(str(te_problems()[0]))
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("LD_PRELOAD", one_gpu.variables_for_te()["LD_PRELOAD"])


def ready(model, label):
    sizes = buckets.sizes(3072, 4096, model.group.size())
    (overlap,) = (overlap for overlap in plan.candidates(model, sizes) if overlap.label == label)
    assert overlap.obstacle() is None
    overlap.set_up()
    return overlap


def errors(device, label, kind, dtype):
    model = small_model(device, dtype, kind)
    overlap, worst = ready(model, label), []
    for tokens in (4096, 1, 3071, 3073, 4095):
        x = same_input(model, tokens, seed=tokens)
        worst.append(worst_row(through_block(model, overlap, x), through_block(model, None, x)))
    return worst


@places
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("label", "kind"),
    [(label, k) for label in LABELS for k in ranks.KINDS if k == "plain" or label != LABELS[1]],
)
def test_same_as_all_reduce(request, backend, count, label, kind, dtype):
    if label == "te":
        request.getfixturevalue("te")
    # Four GEMMs in sequence. In FP8, a rounding may move an activation of each by one step.
    bound = 1 / 8 if kind == "fp8" else 4 * torch.finfo(dtype).eps
    for worst in ranks.run(errors, count, label, kind, dtype, device="cuda", backend=backend):
        print("ERRORS", label, kind, dtype, worst)
        assert all(error < bound for error in worst)


def stalled_errors(device, skip_waits):
    """The GPU lags far behind the CPU, on a stream that is not the default one."""
    model = small_model(device, torch.float16, "biased")
    inputs = [same_input(model, 2047, seed) for seed in range(3)]
    expected = [through_block(model, None, x) for x in inputs]

    def stall():
        torch.cuda._sleep(10**7 * (1 + 2 * dist.get_rank()))

    def stalled(multiply):
        def gemm(x):
            stall()  # A collective that does not wait for this would send stale memory.
            return multiply(x)

        return gemm

    block = [replace(layer, multiply=stalled(layer.multiply)) for layer in model.blocks[0]]
    model = replace(model, blocks=[block])
    overlap, results, stream = ready(model, "4 chunks"), [], torch.cuda.Stream()
    if skip_waits:
        dist.Work.wait = lambda work: True
        time.sleep(dist.get_rank())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for x in inputs:
            late = torch.full_like(x, torch.nan)
            stall()
            results.append(through_block(model, overlap, late.copy_(x)))
            # Memory that was freed too early would now be overwritten.
            poison = [torch.full((2**n,), torch.nan, device=device) for n in range(12, 20)]
            del late, poison
    torch.cuda.synchronize()
    return [worst_row(*pair) for pair in zip(results, expected, strict=True)]


@places
def test_streams_are_ordered(backend, count):
    bound = 4 * torch.finfo(torch.float16).eps
    for worst in ranks.run(stalled_errors, count, False, device="cuda", backend=backend):
        assert all(error < bound for error in worst)
    if backend == "gloo":  # Is slow enough to be sure that this test fails without the waits.
        unordered, *_ = ranks.run(stalled_errors, count, True, device="cuda", backend=backend)
        assert not all(error < bound for error in unordered)


def replay_errors(device, label):
    model = small_model(device, torch.bfloat16)
    overlap, x = ready(model, label), same_input(model, 4095)
    through_block(model, overlap, x)
    torch.cuda.synchronize()
    graph, worst = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        result = through_block(model, overlap, x)
    for seed in (1, 2):
        x.copy_(same_input(model, 4095, seed))
        graph.replay()
        worst.append(worst_row(result, through_block(model, None, x)))
    return worst


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    "count",
    [
        pytest.param(2, marks=pytest.mark.gpu, id="one GPU"),
        pytest.param(GPUS, marks=pytest.mark.gpus, id="several GPUs"),
    ],
)
def test_cuda_graph(request, count, label):
    if label == "te":
        request.getfixturevalue("te")
    for worst in ranks.run(replay_errors, count, label, device="cuda", backend="nccl"):
        assert all(error < 4 * torch.finfo(torch.bfloat16).eps for error in worst)


def automatic_plan(device):
    made = plan.make_plan(small_model(device, torch.bfloat16, most_tokens=1536), "auto", 1024)
    return made.details


@places
@pytest.mark.parametrize("with_te", [False, True])
def test_self_check_passes_and_ranks_agree(request, backend, count, with_te):
    """On one GPU and without the fixture, TE fails midway and leaves a CUDA error behind."""
    if with_te:
        request.getfixturevalue("te")
    first, *others = ranks.run(automatic_plan, count, device="cuda", backend=backend)
    print("PLAN", first)
    assert all(other == first for other in others)
    te_works = not te_problems() and (with_te or torch.cuda.device_count() > 1)
    assert set(first["not_used"]) == (set() if te_works else {"te"})


def fp16_through_te(device):
    Userbuffers.serves = lambda overlap, layer: True
    with pytest.raises(AccelError, match="te: it gives wrong values for o at 1024 tokens"):
        plan.make_plan(small_model(device, torch.float16, most_tokens=1024), "te", 1024)
    return True


@places
def test_te_cannot_add_fp16(te, backend, count):
    """Why fp16 layers scatter in chunks. This fails once TE has learnt it."""
    assert all(ranks.run(fp16_through_te, count, device="cuda", backend=backend))
