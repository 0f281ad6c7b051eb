"""Showing users' text in a terminal."""

import sys


def printable(text: str) -> str:
    """Spell out what a terminal would act on, such as line ends and escape sequences."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, end: str = "\n") -> None:
    """For progress and remarks, which are no part of a command's result."""
    print(printable(text), end=end, file=sys.stderr, flush=True)
