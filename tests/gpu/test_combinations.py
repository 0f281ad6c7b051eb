"""The features of docs/combining.md that a dry run cannot show: they need graphs, or CUDA."""

import copy
import dataclasses
import shutil

import pytest
import torch

from tests.support import calibrated, fp8, models, reference
from tests.support.engines import GPU, from_disk, request
from tests.support.setups import SETUPS

pytestmark = pytest.mark.gpu

WITH_WEIGHTS = {
    name: SETUPS[name]
    for name in ("gemlite", "torchao", "torchao checkpoint", "modelopt-fp8", "wna16")
} | {
    "FP8 prefill": dataclasses.replace(
        SETUPS["gemlite"],
        keywords={
            "torchao_config": "gemlite-4-64",
            "torchao_prefill": "fp8",
            "calibration": "none",
        },
    )
}
ON_ONE_GPU = {name: setup for name, setup in SETUPS.items() if name != "te-overlap"}
# One prompt to a call, so that every engine forms the same batches and picks the same kernels.
GENERATE = [["generate", request(models.prompts(n), new_tokens=16)] for n in (50, 700)]


@pytest.fixture(scope="module")
def trained():
    return models.trained_llama("cuda").requires_grad_(False).cpu()


@pytest.fixture(scope="module")
def serve(old_host, tmp_path_factory):
    cache = {"SGLANG_ACCEL_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}

    def answers(setup, folder, calls, **more):
        engine = GPU | setup.keywords | {"model_path": folder, "dtype": "float16"} | more
        step = {"engine": engine, "calls": calls}
        results, outcome = old_host.script(step, dry=False, variables=cache)
        assert results, outcome.log
        assert results[0]["info"]["accel_plugins"][setup.plugin]["layers"]
        answers.statistics = outcome.statistics if setup == SETUPS["gemlite"] else ()
        return results[0]["answers"]

    return answers


def assert_same(ours, expected):
    ours, expected = ([answer for [answer] in calls] for calls in (ours, expected))
    assert [answer["output_ids"] for answer in ours] == [a["output_ids"] for a in expected]
    # Twice what fp16's rounding costs this model. Some kernels add in no fixed order.
    distance = reference.engine_logprobs(ours) - reference.engine_logprobs(expected)
    assert distance.abs().mean() < 0.002


@pytest.mark.parametrize("setup", WITH_WEIGHTS.values(), ids=WITH_WEIGHTS)
def test_captured_graphs_see_an_update(serve, trained, tmp_path, setup):
    other = copy.deepcopy(trained)
    for layer, source in zip(other.model.layers, reversed(trained.model.layers), strict=True):
        layer.load_state_dict(source.state_dict())
    old, new = setup.save(other, tmp_path / "old"), setup.save(trained, tmp_path / "new")
    # Each differs from the served model in every layer, and has its fault in a tensor of SGLang's.
    nan, incomplete = (shutil.copytree(new, tmp_path / name) for name in ("nan", "incomplete"))
    fp8.change_matching(nan, "model.norm", lambda weight: weight * torch.nan)
    fp8.change_matching(incomplete, "lm_head", None)
    updates = [setup.save(models.llama(), tmp_path / "narrow"), nan, incomplete, new]

    answers = serve(
        setup, old, [*GENERATE, *(c for f in updates for c in (from_disk(f), *GENERATE))]
    )
    before, *kept, updated = (answers[first : first + 2] for first in range(0, len(answers), 3))
    assert [done for done, *_ in answers[2::3]] == [False, False, False, True]
    for after in kept:
        assert_same(after, before)
    if serve.statistics:  # The update keeps them, where another engine would measure its own.
        model = calibrated.load(new, serve.statistics, dtype=torch.float16, device="cuda").float()
        scored = [answer for [answer] in updated]
        distance = reference.engine_logprobs(scored) - reference.logprobs(model, scored)
        assert distance.abs().mean() < 0.002
    else:
        assert_same(updated, serve(setup, new, GENERATE))
    assert updated[0][0]["output_ids"] != before[0][0]["output_ids"]


@pytest.mark.parametrize("setup", WITH_WEIGHTS.values(), ids=WITH_WEIGHTS)
def test_memory_release_and_resume(serve, trained, tmp_path, setup):
    pytest.importorskip("torch_memory_saver")
    folder = setup.save(trained, tmp_path)
    pause = [["release_memory_occupation", {}], ["resume_memory_occupation", {}], from_disk(folder)]
    answers = serve(setup, folder, [*GENERATE, *pause, *GENERATE], enable_memory_saver=True)
    assert answers[-3][0], answers[-3]
    assert_same(answers[-2:], answers[:2])


@pytest.mark.parametrize("setup", ON_ONE_GPU.values(), ids=ON_ONE_GPU)
def test_speculative_decoding(serve, trained, tmp_path, setup):
    """The draft is the unquantized model, so that some of its tokens are taken."""
    folder = setup.save(trained, tmp_path / "target")
    speculation = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": models.save(trained, tmp_path / "draft"),
        "speculative_draft_model_quantization": "unquant",
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }
    calls = [["generate", request(models.prompts(*range(40, 48)), new_tokens=32)]]
    [drafted], [plain] = serve(setup, folder, calls, **speculation), serve(setup, folder, calls)
    assert sum(answer["meta_info"]["spec_num_correct_drafts"] for answer in drafted)

    model = setup.model(folder, 1, serve.statistics)
    with torch.no_grad():
        ours, yardstick = (
            (reference.engine_logprobs(answers) - reference.logprobs(model, answers)).abs().mean()
            for answers in (drafted, plain)
        )
    assert ours < 2 * yardstick
