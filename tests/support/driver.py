"""Run steps against SGLang's public interface, as a user's program would: driver.py PLAN RESULTS.

{"engine": keywords, "calls": [[method, keywords], ...]} starts an engine and makes the calls.
{"flags": [...]} reads a command line and resolves it, as `sglang serve` does before it starts.
In place of the keywords, an engine takes a list of flags. A method may be one of `OWN_CALLS`.
"""

import dataclasses
import json
import os
import sys
import threading
from pathlib import Path

RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def update_from_tensors(engine, file, load_format=None):
    from safetensors.torch import load

    tensors = list(load(Path(file).read_bytes()).items())
    engine.begin_weight_update()
    answer = engine.update_weights_from_tensor(tensors, load_format)
    engine.end_weight_update()
    return answer


def update_from_trainer(engine, file, ranks):
    """This process is the trainer, in a process group with the engine's ranks."""
    import torch
    from safetensors.torch import load
    from sglang.srt.utils import init_custom_process_group
    from sglang.srt.utils.network import get_free_port

    tensors, port = load(Path(file).read_bytes()), get_free_port()
    name = f"trainer at {port}"

    def send():
        address = f"tcp://127.0.0.1:{port}"
        group = init_custom_process_group("gloo", address, None, 1 + ranks, 0, group_name=name)
        for tensor in tensors.values():
            torch.distributed.broadcast(tensor, src=0, group=group)

    threading.Thread(target=send, daemon=True).start()
    assert engine.init_weights_update_group("127.0.0.1", port, 1, 1 + ranks, name, "gloo")[0]
    types = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()]
    shapes = [list(tensor.shape) for tensor in tensors.values()]
    engine.begin_weight_update()
    answer = engine.update_weights_from_distributed(list(tensors), types, shapes, name)
    engine.end_weight_update()
    return answer


def try_saving(engine, path):
    try:
        engine.save_sharded_model(path=path, pattern=None, max_size=None)
    except (AssertionError, RuntimeError) as error:
        return str(error)


OWN_CALLS = {call.__name__: call for call in (update_from_tensors, update_from_trainer, try_saving)}


def call(engine, method, keywords):
    if method in OWN_CALLS:
        return OWN_CALLS[method](engine, **keywords)
    return getattr(engine, method)(**keywords)


def engine_step(engine, calls=()):
    import sglang

    if os.environ.get(RENDEZVOUS):
        os.environ[RENDEZVOUS] += "+"  # The last engine's ranks have left their addresses in it.
    if isinstance(engine, list):
        engine = {"server_args": read_flags(engine)}
    running = sglang.Engine(**engine)
    try:
        answers = [call(running, *each) for each in calls]
        return {"answers": answers, "info": running.get_server_info()}
    finally:
        running.shutdown()


def read_flags(flags):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    return prepare_server_args(flags)


def flags_step(flags):
    server_args = read_flags(flags)
    server_args.resolve_once()
    accelerators = sorted({"gemlite", "sglang_accel_plugins.kernels"} & set(sys.modules))
    return {"settings": dataclasses.asdict(server_args._accel_settings), "imported": accelerators}


def run(step):
    try:
        return (engine_step if "engine" in step else flags_step)(**step)
    except (ValueError, TypeError, SystemExit) as error:
        return {"error": str(error), "type": type(error).__name__}


if __name__ == "__main__":
    results = [run(step) for step in json.loads(Path(sys.argv[1]).read_text())]
    Path(sys.argv[2]).write_text(json.dumps(results, default=str))
