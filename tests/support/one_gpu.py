"""Let several ranks share one GPU. They take turns on it, so their times mean nothing."""

import functools
import subprocess

from tests.support.engines import scratch

# Each rank also needs an NCCL_HOSTID of its own, to take the others' GPU for another one.
VARIABLES = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "UB_SKIPMC": "1",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
}
ENGINE_VARIABLES = VARIABLES | {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
SHARE_ONE_GPU = """
def change():
    import contextlib, os
    from sglang.srt.entrypoints import engine

    engine.maybe_reindex_device_id = lambda gpu_id: contextlib.nullcontext(0)
    os.environ["NCCL_HOSTID"] = str(os.getpid())
"""
_PEERS = "int cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = 1; return 0; }"


@functools.cache
def variables_for_te():
    """TE asks whether it can reach a second GPU, before it opens the other rank's memory."""
    library = scratch() / "peers.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=_PEERS, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
