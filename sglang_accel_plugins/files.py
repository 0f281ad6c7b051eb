"""Writing files that users keep."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step: a reader or another writer never meets half a file."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path, replace: bool) -> Iterator[Path]:
    """Yields a folder to fill, which then appears at `path` whole. A failure leaves no trace.

    Without `replace`, nothing but an empty folder gives way. A finished folder that cannot be
    put in its place is kept, and the `OSError` says where.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = (path.with_name(f".{uuid.uuid4().hex}.{kind}") for kind in ("tmp", "old"))
    draft.mkdir()
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    try:
        if replace and path.exists():
            path.rename(old)
        draft.rename(path)
    except OSError as error:
        raise OSError(f"{error.strerror}. The result is in {draft}") from None
    finally:
        if old.exists() and not os.path.lexists(path):
            old.rename(path)
    shutil.rmtree(old, ignore_errors=True)
