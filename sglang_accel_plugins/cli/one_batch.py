"""Run SGLang's one-batch benchmark with the plugins loaded in every rank."""

from collections.abc import Sequence

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.host import engine


def main(arguments: Sequence[str]) -> int:
    engine.one_batch(host_flags.prepare(host_flags.name_model(arguments)))
    return 0
