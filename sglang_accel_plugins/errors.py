"""The one exception that this package raises on purpose."""


class AccelError(ValueError):
    """Something that was asked for cannot be done. The message gives the cause and the fix."""


def explain(error: BaseException) -> str:
    """Another's exception, for a message of ours."""
    return f"{type(error).__name__}: {error}"
