"""What SGLang's CUDA build needs to run on a CPU. To be set before SGLang is imported."""

import os
import sys
from pathlib import Path

STUBS = Path(__file__).with_name("cpu_stubs")
FLAGS = (
    *("--device", "cpu"),
    *("--dtype", "float32"),
    *("--attention-backend", "torch_native"),
    *("--max-total-tokens", "8192"),
    "--sleep-on-idle",  # A waiting rank would otherwise spin on a core that others need.
)


def environment() -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STUBS), os.environ.get("PYTHONPATH")])),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHDYNAMO_DISABLE": "1",
        # NCCL then fails to load, and ranks talk over gloo.
        "SGLANG_NCCL_SO_PATH": os.devnull,
        # SGLang requires an entry per rank, but pins no thread without its compiled kernels.
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0"] * 64),
    }


def enter() -> None:
    """Set this process and its children up for a dry run."""
    os.environ.update(environment())
    sys.path.insert(0, str(STUBS))
