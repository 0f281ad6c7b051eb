"""Two ranks of a real engine on one GPU."""

import json

import pytest
import torch

from tests.support import calibrated, models, one_gpu, packages, reference
from tests.support.engines import GPU, request

pytestmark = pytest.mark.gpu

SAVE_PLANS = """
    from sglang.srt.managers.scheduler import Scheduler

    def get_init_info(scheduler, original=Scheduler.get_init_info):
        from sglang_accel_plugins.ops.wna16 import PLANS

        with open(os.path.join(os.environ["PLANS"], f"{os.getpid()}.json"), "w") as file:
            json.dump({str(shape): repr(plan) for shape, plan in PLANS.items()}, file)
        return original(scheduler)

    Scheduler.get_init_info = get_init_info
"""


def test_ranks_with_an_empty_cache_end_up_with_the_same_plans(old_host, tmp_path):
    folder = models.save(models.trained_llama("cuda"), tmp_path / "model")
    change = f"import json\n{one_gpu.SHARE_ONE_GPU}{SAVE_PLANS}"
    host = old_host.with_path(packages.add_host_change(tmp_path / "site", change))
    settings = {"model_path": folder, "dtype": "float16", "plugin": "gemlite", "tp_size": 2}
    step = {
        "engine": GPU | settings | {"disable_custom_all_reduce": True},
        "calls": [["generate", request(models.prompts(50, 300), new_tokens=8)]],
    }
    variables = one_gpu.ENGINE_VARIABLES | {"PLANS": str(tmp_path), "SGLANG_ACCEL_TUNE": "1"}
    results, outcome = host.script(step, dry=False, variables=variables)
    assert results, outcome.log

    report = results[0]["info"]["accel_plugins"]["gemlite"]
    first, second = (json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
    assert first == second
    assert len(first) == report["tuned"] == 4
    [answers] = results[0]["answers"]
    model = calibrated.load(folder, outcome.statistics, dtype=torch.float16, device="cuda").float()
    distance = reference.engine_logprobs(answers) - reference.logprobs(model, answers)
    assert distance.abs().mean() < 0.005  # fp16's rounding costs this model 0.001.
