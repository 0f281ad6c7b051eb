"""A change to the host, for `packages.add_host_change`: the server info gains what a rank holds."""


def change():
    import gc
    import sys

    import psutil
    import torch
    import triton
    from sglang.srt.managers.scheduler import Scheduler

    compiled = []

    def note(fn, **_):
        compiled.append(f"{fn.module}.{fn.name}")

    triton.knobs.runtime.jit_post_compile_hook = note

    def get_internal_state(scheduler, request, original=Scheduler.get_internal_state):
        answer, ours = original(scheduler, request), ("sglang_accel_plugins", "gemlite")
        gc.collect()
        answer.internal_state["watched"] = {
            "compiled": [name for name in compiled if name.startswith(ours)],
            "modules": sorted(name for name in sys.modules if name.startswith(ours)),
            "resident": psutil.Process().memory_info().rss,
            "gpu": torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
        }
        return answer

    Scheduler.get_internal_state = get_internal_state
