"""The one exception that this package raises on purpose, and help for its messages."""

from collections.abc import Sequence


class AccelError(ValueError):
    """Something that was asked for cannot be done. The message gives the cause and the fix."""


def explain(error: BaseException) -> str:
    """Another's exception, for a message of ours."""
    return f"{type(error).__name__}: {error}"


def abbreviated(names: Sequence[str], shown: int) -> str:
    """The first few of a list, and how many more it has."""
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
