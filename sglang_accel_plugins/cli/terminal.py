"""Showing users' text in a terminal."""


def printable(text: str) -> str:
    """Spell out what a terminal would act on, such as line ends and escape sequences."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
