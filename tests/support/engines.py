"""Run the real SGLang, always in other processes: a failing engine kills the one that made it."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest
import torch

from sglang_accel_plugins.host import dry_run
from tests.support import calibrated

CPU = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "max_total_tokens": 2048,
    "sleep_on_idle": True,
}
GPU = {
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_flashinfer_autotune": True,
    "disable_radix_cache": True,
    "cuda_graph_bs_decode": [1, 16],
    "cuda_graph_bs_prefill": [64, 1024],
    "max_total_tokens": 8192,
    "max_running_requests": 16,
    "mem_fraction_static": 0.6,
    "log_level": "info",
}
# No model refuses these, though some would not run with them.
LOAD_ONLY = [*dry_run.FLAGS, "--attention-backend", "intel_amx", "--moe-runner-backend", "triton"]
LOAD_ONLY += ["--disable-radix-cache"]
ACCEL = [sys.executable, "-c", "import sys, sglang_accel_plugins.cli as c; sys.exit(c.main())"]
SERVE = [sys.executable, "-c", "from sglang.cli.main import main; main()", "serve"]
TIMEOUT = 400
SITE = Path(__file__).with_name("site")


def request(prompts, new_tokens=6):
    """Arguments for `generate` that score every token."""
    return {
        "input_ids": prompts,
        "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": 0,
    }


def from_disk(folder):
    return ["update_weights_from_disk", {"model_path": str(folder)}]


def without_bytes(report):
    """A plugin's report, less what test_server.py holds to the weights' true size."""
    assert 0 < report["weight_share"] < 1
    return {key: value for key, value in report.items() if not key.startswith("weight_")}


def as_flags(keywords):
    for name, value in keywords.items():
        if value != [] and value is not False:
            yield f"--{name.replace('_', '-')}"
        yield from (
            ()
            if isinstance(value, bool)
            else map(str, value if isinstance(value, list) else [value])
        )


def reserve_port():
    """A server can still bind it, but until this run ends, nobody gets it as "any free port"."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_host(version):
    """SGLang as installed, or as unpacked in a folder that SGLANG_ACCEL_TEST_HOSTS lists."""
    folders = os.environ.get("SGLANG_ACCEL_TEST_HOSTS", "").split(os.pathsep)
    if metadata.version("sglang") == version:
        return Host(version, ())
    for folder in filter(None, folders):
        if any(d.version == version for d in metadata.distributions(name="sglang", path=[folder])):
            return Host(version, (folder,))
    if any(folders):
        pytest.fail(f"SGLANG_ACCEL_TEST_HOSTS has no SGLang {version}")
    pytest.skip(f"needs SGLang {version}, which ci/test installs")


@functools.cache
def scratch():
    """A folder for this whole run. It is also the engines' cache of the Hugging Face Hub."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def warm_start(version):
    """The address and the process of site/warm_start.py. It lasts as long as this one."""
    address, log = scratch() / version, scratch() / f"{version}.log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, SITE / "warm_start.py", address],
            env=find_host(version).environment(dry=True),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
    assert b"ready\n" in process.stdout, log.read_text()
    return str(address), process


@dataclass(frozen=True)
class Outcome:
    code: int
    output: str
    log: str
    statistics: list = ()
    """Those of calibration, for each rank."""


@dataclass(frozen=True)
class Host:
    version: str
    path: tuple[str, ...]

    def with_path(self, folder):
        return Host(self.version, (str(folder), *self.path))

    def environment(self, dry):
        env = os.environ | (dry_run.environment() if dry else {})
        path = [*self.path, env.get("PYTHONPATH"), str(SITE)]
        return env | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_CACHE": str(scratch()),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    @contextlib.contextmanager
    def start(self, command, *, dry=True, warm=None, variables=None):
        """Yields the process, and a function that reads its output and its log.

        `warm` is for engines on the CPU, and the default with `dry`. Their workers and driver.py
        then find SGLang imported, so that `variables` do not reach what is read on import.
        """
        with tempfile.TemporaryDirectory() as folder:
            env = self.environment(dry) | {
                "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
                "SGLANG_ACCEL_CACHE_DIR": f"{folder}/cache",
                **(variables or {}),
            }
            if dry if warm is None else warm:
                env["WARM_START"], _ = warm_start(self.version)
            files = Path(folder, "output"), Path(folder, "log")
            with files[0].open("w") as output, files[1].open("w") as log:
                process = subprocess.Popen(
                    command, env=env, cwd=folder, stdout=output, stderr=log, start_new_session=True
                )
            process.cache = Path(env["SGLANG_ACCEL_CACHE_DIR"])
            try:
                yield process, lambda: [file.read_text(errors="replace") for file in files]
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                print(files[1].read_text(errors="replace")[-12000:])

    def run(self, command, timeout=TIMEOUT, **settings):
        with self.start(command, **settings) as (process, read):
            return Outcome(process.wait(timeout), *read(), calibrated.statistics(process.cache))

    def accel(self, *arguments, **settings):
        """Run `sglang-accel`, which has to set up its dry run by itself."""
        return self.run([*ACCEL, *map(str, arguments)], dry=False, **settings)

    def script(self, *steps, **settings):
        """Run the steps of driver.py in one process. Returns their results, and the outcome."""
        with tempfile.TemporaryDirectory() as folder:
            plan, results = Path(folder, "plan"), Path(folder, "results")
            plan.write_text(json.dumps(steps))
            driver = Path(__file__).with_name("driver.py")
            outcome = self.run([sys.executable, driver, plan, results], **settings)
            return json.loads(results.read_text()) if results.exists() else None, outcome

    def load(self, cases):
        """For each name, a folder, flags and updates. Returns what load_only.py finds."""
        with tempfile.TemporaryDirectory() as scratch:
            files = {name: Path(scratch, str(number)) for number, name in enumerate(cases)}
            plan = [
                [["--model-path", folder, *LOAD_ONLY, *flags], updates, files[name]]
                for name, (folder, flags, updates) in cases.items()
            ]
            Path(scratch, "plan").write_text(json.dumps(plan, default=str))
            script = Path(__file__).with_name("load_only.py")
            self.run([sys.executable, script, Path(scratch, "plan")], TIMEOUT + 5 * len(plan))
            return {name: torch.load(file) for name, file in files.items()}

    @contextlib.contextmanager
    def serve(self, command, *, dry=True, **settings):
        """Yields a function that sends the server a request, and one that reads its log."""
        port = reserve_port()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def send(route, body=None):
            data = None if body is None else json.dumps(body).encode()
            url, headers = f"http://127.0.0.1:{port}{route}", {"Content-Type": "application/json"}
            with direct.open(urllib.request.Request(url, data, headers), timeout=TIMEOUT) as reply:
                return reply.read().decode() if route == "/metrics" else json.load(reply)

        flags = [*(dry_run.FLAGS if dry else ()), "--host", "127.0.0.1", "--port", str(port)]
        with self.start([*command, *flags], dry=dry, **settings) as (process, read):
            deadline = time.monotonic() + TIMEOUT
            # Without its warm-up, SGLang may say that it is ready before it listens.
            while "ready to roll" not in read()[1] or not is_listening(port):
                assert process.poll() is None, "the server stopped"
                assert time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield send, lambda: read()[1]
