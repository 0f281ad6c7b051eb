"""Showing users' text in a terminal."""

import sys


def printable(text: str) -> str:
    """Escape control characters, such as line ends and the start of an escape sequence."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, end: str = "\n") -> None:
    """Print progress or a remark to stderr, apart from the command's result."""
    print(printable(text), end=end, file=sys.stderr, flush=True)
