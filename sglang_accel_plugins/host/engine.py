"""Start SGLang from command-line flags, for `sglang-accel`."""

import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import entry, seams


def load_plugins() -> None:
    from sglang.srt import plugins

    plugins.load_plugins()
    entry.register()  # SGLANG_PLUGINS may exclude us, and SGLang's loader swallows errors.


@contextlib.contextmanager
def running(flags: Sequence[str]) -> Iterator[Any]:
    """An `Engine` with the flags of `sglang serve`."""
    load_plugins()
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.server_args import prepare_server_args

    engine = Engine(server_args=prepare_server_args(list(flags)))
    try:
        yield engine
    finally:
        engine.shutdown()


def serve(flags: Sequence[str]) -> None:
    load_plugins()
    from sglang.cli.main import main

    sys.argv = ["sglang", "serve", *flags]
    main()


def one_batch(flags: Sequence[str]) -> None:
    """Run SGLang's one-batch benchmark, which loads no plugins and ignores a rank's failure."""
    benchmark = _calibrating_benchmark()
    ranks = []

    def new_rank(target: Callable[..., None], args: Sequence[Any]) -> multiprocessing.Process:
        ranks.append(multiprocessing.Process(target=_rank_main, args=(target, *args)))
        return ranks[-1]

    benchmark.multiprocessing = SimpleNamespace(Process=new_rank)
    sys.argv = ["sglang-accel one-batch", *flags]
    benchmark.cli_main()
    if failed := sum(rank.exitcode != 0 for rank in ranks):
        raise AccelError(f"{failed} of {len(ranks)} ranks failed. The log above says why.")


@functools.cache
def _calibrating_benchmark() -> Any:
    """It has no scheduler, which is where an engine calibrates."""
    load_plugins()
    from sglang_accel_plugins.host.loading import load

    benchmark = seams.one_batch_benchmark()
    benchmark.load_model = functools.partial(load.get_ready, benchmark.load_model)
    return benchmark


def _rank_main(work: Callable[..., None], *arguments: Any) -> None:
    _calibrating_benchmark()
    work(*arguments)
