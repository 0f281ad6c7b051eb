"""Run steps against SGLang's public interface, as a user's program would: driver.py PLAN RESULTS.

{"engine": keywords, "calls": [[method, keywords], ...]} starts an engine and makes the calls.
{"flags": [...]} reads a command line and resolves it, as `sglang serve` does before it starts.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def engine_step(engine, calls=()):
    import sglang

    if os.environ.get(RENDEZVOUS):
        os.environ[RENDEZVOUS] += "+"  # The last engine's ranks have left their addresses in it.
    running = sglang.Engine(**engine)
    try:
        answers = [getattr(running, method)(**keywords) for method, keywords in calls]
        return {"answers": answers, "info": running.get_server_info()}
    finally:
        running.shutdown()


def flags_step(flags):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args(flags)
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
