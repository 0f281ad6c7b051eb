"""The entry point that SGLang calls in each of its processes."""

import functools
import logging

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import seams

logger = logging.getLogger(__name__)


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
    if faults := seams.faults():
        logger.warning("No plugin can attach to this SGLang: %s.", "; ".join(faults))
    else:
        from sglang_accel_plugins.host import ranks
        from sglang_accel_plugins.host.loading import detection, fp8_config, load, updates

        flags.install_config_file()
        detection.install()
        fp8_config.install()
        load.install()
        updates.install()  # After loading, so that it sees the tensors that plugins have read.
        ranks.install()
