"""Write the output folder of `quantize` atomically, and keep the user's own files in it."""

import contextlib
import filecmp
import hashlib
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from sglang_accel_plugins.checkpoint import ModelFiles
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.utils.files import write_json

MANIFEST, FORMAT = "sglang-accel.json", 1
# The files to replace in a checkpoint that has no manifest.
_CHECKPOINT = re.compile(
    r"(hf_quant_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_NEEDED_TO_SERVE = (".json", ".jinja", ".safetensors", ".model", ".txt", ".py")
_HASHED_BYTES = 16 << 20


def check(out: Path, inputs: Iterable[Path], force: bool) -> None:
    """Raise if `out` must not or cannot be written. Its symlinks must already be resolved."""
    for given in inputs:
        for file in (given, *given.rglob("*")):
            is_reached = file == given or file.is_symlink()  # `out` may be inside an input folder.
            if is_reached and any(hop.is_relative_to(out) for hop in _hops(file)):
                raise AccelError(f"Writing {out} would replace {file}. Name another folder.")
    if os.path.ismount(out) or out == Path.cwd():
        raise AccelError(f"{out} cannot be replaced whole. Name a new folder inside it.")
    try:
        if not os.listdir(out):
            return
    except FileNotFoundError:
        return
    except NotADirectoryError:
        pass
    if not ((out / "hf_quant_config.json").is_file() or _listed(out)):
        raise AccelError(
            f"{out} exists, and is no checkpoint that quantize writes. Name another folder."
        )
    if not force:
        raise AccelError(f"{out} exists. Name another folder, or replace it with --force.")


def _hops(path: Path) -> Iterator[Path]:
    """Each path in a chain of symlinks."""
    while path.exists():
        yield (path := Path(os.path.realpath(path.parent), path.name))
        if not path.is_symlink():
            yield path.resolve()
            return
        path = path.parent / path.readlink()


@contextlib.contextmanager
def writing(out: Path, force: bool) -> Iterator[Path]:
    """Yields a temporary folder to fill, and then renames it to `out`. An exception removes it.

    Without `force`, only an empty `out` is replaced. If the rename fails, the finished folder is
    kept, and the `OSError` says where.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    draft, old = (out.with_name(f".{uuid.uuid4().hex}.{kind}") for kind in ("tmp", "old"))
    draft.mkdir()
    try:
        yield draft
        for file in _files(draft):  # safetensors ignores the umask and uses mode 0600.
            (draft / file).chmod(draft.stat().st_mode & 0o666)
        hashes = {file: _fingerprint(draft / file) for file in _files(draft)}
        write_json(draft / MANIFEST, {"format": FORMAT, "files": hashes})
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    try:
        if force and out.exists():
            out.rename(old)
        draft.rename(out)
    except OSError as error:
        if old.exists() and not os.path.lexists(out):
            old.rename(out)
        kept = f", and the earlier folder in {old}" * old.exists()
        raise OSError(f"{error.strerror}. The result is in {draft}{kept}") from None
    if old.exists():
        try:
            _delete_ours(old)
            _carry_over(old, out)
        except OSError as error:
            raise OSError(f"{error}. It is written, but some earlier files are in {old}") from None


def _files(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]


def _fingerprint(file: Path) -> str:
    """Its size and the hash of its start, so that a large model is not read again."""
    with file.open("rb") as opened:
        return f"{file.stat().st_size}:{hashlib.sha256(opened.read(_HASHED_BYTES)).hexdigest()}"


def _listed(folder: Path) -> dict[str, str] | None:
    """The fingerprints in its manifest, if it has a whole one."""
    try:
        manifest = ModelFiles(str(folder)).read_json(MANIFEST) if folder.is_dir() else None
    except AccelError:
        return None
    listed = manifest.get("files") if manifest and manifest.get("format") == FORMAT else None
    return listed if isinstance(listed, dict) else None


def _delete_ours(old: Path) -> None:
    """Delete the files that `quantize` wrote, except those that the user has changed since."""
    listed = _listed(old)
    for name in _files(old):
        if listed is None:
            is_ours = bool(_CHECKPOINT.fullmatch(name))
        else:
            is_ours = name == MANIFEST or (
                name in listed and listed[name] == _fingerprint(old / name)
            )
        if is_ours:
            (old / name).unlink()
            for parent in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # Only an empty folder is removed.
                    (old / parent).rmdir()


def _carry_over(old: Path, new: Path) -> None:
    """Move the user's files to `new`. One that clashes with a model file gets `.orig` added."""
    for entry in sorted(old.iterdir()):
        target = new / entry.name
        if entry.is_dir() and not entry.is_symlink() and target.is_dir():
            _carry_over(entry, target)
            continue
        both_files = entry.is_file() and target.is_file()
        may_replace = both_files and (
            target.suffix not in _NEEDED_TO_SERVE or filecmp.cmp(entry, target, shallow=False)
        )
        names = (new / f"{entry.name}{'.orig' * count}" for count in itertools.count())
        entry.rename(target if may_replace else next(n for n in names if not os.path.lexists(n)))
    old.rmdir()
