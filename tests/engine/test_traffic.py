"""A real server under mixed traffic, from the OpenAI client and from SGLang's serving benchmark."""

import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from tests.support import fp8, models, packages
from tests.support.engines import GPU, SERVE, as_flags

WATCHER = (Path(__file__).parents[1] / "support" / "watcher.py").read_text()
PACKED = {"torchao_config": "gemlite-32-4-64", "torchao_prefill": "fp8"}
ON_GPU = GPU | {"dtype": "float16", "disable_radix_cache": False}
SERVERS = {
    "cpu": (
        PACKED | {"plugin": "flashinfer", "chunked_prefill_size": 256},
        ["flashinfer", "gemlite"],
    ),
    "gpu, gemlite": (ON_GPU | PACKED, ["gemlite"]),
    "gpu, torchao": (ON_GPU | {"torchao_config": "fp8dq-per_row"}, ["torchao"]),
    "gpu, FP8": (ON_GPU | {"plugin": "flashinfer"}, ["flashinfer", "modelopt-fp8"]),
}
# Without its warm-up, SGLang may call its own port before that listens. This is the log's entry.
EARLY_CALL = re.compile(r"post-warmup freeze_gc failed\n.*?^(?=\[)", re.S | re.M)
ASCII = models.TEXT.decode().encode("ascii", "ignore").decode()


def one_request(client, seed, longest):
    """Returns how it went. A text of n letters is n tokens."""
    chance = random.Random(seed)
    length, new_tokens = round(longest ** chance.random()), chance.randint(1, 24)
    prompt = ASCII[chance.randrange(9999) :][:length]
    ask = {"model": "any", "prompt": prompt, "extra_body": {"ignore_eos": True}}
    if seed % 5 == 0:
        with client.completions.create(**ask, max_tokens=400, stream=True) as stream:
            next(stream)
        return "cancelled"
    if seed % 2:
        usage = client.completions.create(**ask, max_tokens=new_tokens).usage
    else:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last = client.completions.create(**ask, max_tokens=new_tokens, **streamed)
        usage = last.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (length, new_tokens)
    return "whole"


def benchmark(host, port, requests, longest, result):
    workload = {
        "backend": "sglang",
        "host": "127.0.0.1",
        "port": port,
        "dataset_name": "random-ids",
        "tokenize_prompt": True,
        "num_prompts": requests,
        "random_input_len": longest,
        "random_output_len": 16,
        "random_range_ratio": 0.1,
        "output_details": True,
        "output_file": result,
    }
    command = [sys.executable, "-m", "sglang.benchmark.serving", *as_flags(workload)]
    assert host.run(command, warm=False).code == 0
    return json.loads(result.read_text())


def state_when_idle(send):
    """Cancelled requests have to leave the server too."""
    deadline = time.monotonic() + 30
    while any(
        load["num_running_reqs"] + load["num_waiting_reqs"] for load in send("/v1/loads")["loads"]
    ):
        assert time.monotonic() < deadline, "requests are still running"
        time.sleep(0.1)
    return send("/server_info")["internal_states"][0]["watched"]


@pytest.mark.parametrize(
    "server", [pytest.param(n, marks=[pytest.mark.gpu] * n.startswith("gpu")) for n in SERVERS]
)
def test_nothing_fails_grows_or_compiles(old_host, llama, tmp_path, server):
    (settings, plugins), dry = SERVERS[server], server == "cpu"
    requests = int(os.environ.get("SGLANG_ACCEL_TEST_REQUESTS", 60 if dry else 1000))
    longest = 500 if dry else 1500
    model = fp8.save(models.llama(), tmp_path / "fp8", fp8.STATIC) if "FP8" in server else llama
    host = old_host.with_path(packages.add_host_change(tmp_path, WATCHER))
    cache = tmp_path / "cache"

    def stored():
        return {file: file.stat().st_mtime_ns for file in cache.rglob("*")}

    command = [*SERVE, "--model-path", model, "--skip-server-warmup", *as_flags(settings)]
    with host.serve(command, dry=dry, variables={"SGLANG_ACCEL_CACHE_DIR": str(cache)}) as (
        send,
        log,
    ):
        info, ready, tuned = send("/server_info"), state_when_idle(send), stored()
        address, direct = f"http://127.0.0.1:{info['port']}/v1", httpx.Client(trust_env=False)
        client = openai.OpenAI(base_url=address, api_key="none", max_retries=0, http_client=direct)

        def traffic(seeds):
            with ThreadPoolExecutor(8) as users:
                return list(users.map(lambda seed: one_request(client, seed, longest), seeds))

        result = benchmark(
            old_host, info["port"], requests // (5 if dry else 1), longest, tmp_path / "out"
        )
        traffic(range(-requests // 2, 0))  # With this, the allocators have met every size.
        before = state_when_idle(send)
        outcomes = traffic(range(requests))
        after = state_when_idle(send)
        assert "Traceback" not in EARLY_CALL.sub("", log())

    assert {name for name, entry in info["accel_plugins"].items() if entry["layers"]} == {*plugins}
    if norms := info["accel_plugins"].get("flashinfer"):
        assert norms["backend"] == ("reference" if dry else "flashinfer")
    assert (result["completed"], any(result["errors"])) == (requests // (5 if dry else 1), False)
    assert outcomes.count("cancelled") == len(range(0, requests, 5))
    growth = {kind: (after[kind] - before[kind]) / 2**20 for kind in ("resident", "gpu")}
    print(f"GROWTH {growth} MiB in {requests} requests")
    assert growth["resident"] < 32
    assert growth["gpu"] < 1
    assert dry or ready["compiled"], "the watcher sees no kernel of ours"
    assert (after["compiled"], after["modules"]) == (ready["compiled"], ready["modules"])
    assert stored() == tuned
