"""Run an engine's work in a process of its own, since a failing engine kills its parent."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sglang_accel_plugins.errors import AccelError, explain

Result = dict[str, Any]
_LOG_TAIL_BYTES = 1 << 16
# The last line of a traceback, or argparse's error message.
_CAUSE = re.compile(r"^(?:[\w.]+\.|sglang serve: )?((?:\w*Error|Exception|error): .+)$", re.M)


def run(log: Path, work: Callable[..., Result], *arguments: Any) -> Result:
    """The result of `work`, or {"error": cause}. Every process that it started is then killed."""
    _quieten_tracker()
    log.write_bytes(b"")
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(work, arguments, sender, log))
    process.start()
    sender.close()
    try:
        result: Result = results.recv()
        return result
    except EOFError:
        return {"error": cause_in(log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace"))}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.kill()
        process.join()


def cause_in(log: str) -> str:
    """Why an engine stopped. An `AccelError` is preferred to the errors that follow from it."""
    causes = _CAUSE.findall(log)
    ours = [cause for cause in causes if cause.startswith("AccelError: ")]
    unknown = "The engine stopped without a reason, as when the machine runs out of memory."
    return re.sub("^(AccelError|error): ", "", next(reversed(ours or causes), unknown))


def _quieten_tracker() -> None:
    """Silence the resource tracker's warning, at exit, about the locks of killed processes."""
    filters = (os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker")
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def _child(
    work: Callable[..., Result], arguments: tuple[Any, ...], sender: Connection, log: Path
) -> None:
    os.setsid()  # So that the engine's workers can be ended with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    try:
        sender.send(work(*arguments))
    except SystemExit as error:
        if isinstance(error.code, str):
            sender.send({"error": error.code.removeprefix("error: ")})
    except AccelError as error:
        sender.send({"error": str(error)})
    except Exception as error:  # Reported at once: a half-built engine may never exit.
        traceback.print_exc()
        sender.send({"error": explain(error)})


def _end_with_parent() -> None:
    """Kill this process group if the parent dies without cleaning up."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
