"""Spare a process the import of SGLang, which is most of the time that a small engine takes.

`warm_start.py ADDRESS` imports SGLang, loads no plugin, and listens. A new worker or driver.py
hands over its arguments, files and environment, and waits while a fork of that one does its work.
So each process still loads the plugins itself, and gets its settings through a pickle.

multiprocessing's own fork server does not do: SGLang's workers signal their parent when they fail.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import types

IMPORTS = ("sglang.srt.entrypoints.engine", "sglang.srt.models.registry")
LEFT_TO_EACH_PROCESS = {"sglang_accel_plugins", "gemlite", "modelopt"}
FREE_FILE_NUMBERS = 512


def hand_over(address):
    """Returns only in a process that has to do its own work."""
    if "--multiprocessing-fork" in sys.argv:
        code = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    elif os.path.basename(sys.argv[0]) in ("driver.py", "load_only.py"):
        code = None
    else:
        return
    listed = os.listdir("/proc/self/fd")  # Has the listing's own, which is closed by now.
    files = [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]
    job = {
        "code": code,
        "argv": sys.argv,
        "path": sys.path,
        "files": files,
        "environ": dict(os.environ),
        "cwd": os.getcwd(),
        "parent": os.getppid(),
    }
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    socket.send_fds(connection, [json.dumps(job).encode()], files)
    os._exit(int(connection.recv(16) or 1))


def listen(address):
    """Returns only in a fork, with a connection that has come in."""
    # Imports leave files open. Those must not get a number that a worker's own file has.
    held = [os.dup(0) for _ in range(FREE_FILE_NUMBERS)]
    for module in IMPORTS:
        importlib.import_module(module)
    for file in held:
        os.close(file)
    assert not LEFT_TO_EACH_PROCESS & set(sys.modules)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No zombies.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        # Standard input ends when the tests do, however they end.
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def watch(worker, connection, parent):
    """Stand in for the worker's parent. The worker and the waiting process end together."""
    signal.signal(signal.SIGQUIT, lambda number, _: os.kill(parent, number))
    try:
        while not select.select([connection], [], [], 0.05)[0]:
            ended, status = os.waitpid(worker, os.WNOHANG)
            if ended:
                connection.send(b"%d" % (os.waitstatus_to_exitcode(status) % 256))
                break
    finally:
        os.killpg(0, signal.SIGKILL)


def work(job, files):
    assert max(job["files"]) < FREE_FILE_NUMBERS
    # Out of the way first: the number that one file has now may be the one that another needs.
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(job["files"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, job["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(job["environ"])
    os.chdir(job["cwd"])
    sys.argv, sys.path[:] = job["argv"], job["path"]
    if job["code"] is None:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(job["code"], vars(main))


def main(address):
    connection = listen(address)
    os.setsid()
    message, files, *_ = socket.recv_fds(connection, 1 << 20, 253)
    job = json.loads(message)
    if worker := os.fork():
        watch(worker, connection, job["parent"])
    connection.close()
    work(job, files)


if __name__ == "__main__":
    main(sys.argv[1])
