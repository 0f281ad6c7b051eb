"""The entry point that SGLang calls in each of its processes."""

import functools

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams


@functools.cache
def register() -> None:
    """Check the seams, then patch them. A second call does nothing.

    SGLang logs an exception from here and carries on. So where the flags can be added they are,
    and a missing seam stops start-up later, in `preflight`, if a plugin is asked for.
    """
    if faults := seams.faults(seams.REQUEST):
        raise AccelError(f"Cannot add the plugins' flags to this SGLang: {'; '.join(faults)}.")

    from sglang_accel_plugins.host import flags, preflight

    flags.install()
    preflight.install()
    if not seams.faults():
        from sglang_accel_plugins.host import loading, ranks

        loading.install()
        ranks.install()
