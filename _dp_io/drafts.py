"""The steps of writing a result safely: a hidden draft, a flush to disk, and a move that replaces nothing."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

_UNSUPPORTED = (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL)


def split(path: Path) -> tuple[Path, Path]:
    """The nearest folder above `path` that exists, and `path` relative to it."""
    whole = path.absolute()
    folder = next((parent for parent in whole.parents if os.path.lexists(parent)), Path(whole.anchor))
    if not folder.is_dir():
        cause = "is a broken link" if folder.is_symlink() and not folder.exists() else "is not a folder"
        raise NotADirectoryError(f"cannot write {path}: {folder} {cause}")
    parts = whole.relative_to(folder).parts
    if ".." in parts[1:]:  # it cancels the missing folder before it
        up = parts.index("..", 1)
        return split(Path(folder, *parts[: up - 1], *parts[up + 1 :]))
    return folder, Path(*parts)


@contextmanager
def hidden(path: Path) -> Iterator[Path]:
    """Yields an unused path in a hidden temporary folder, with the same name and file system as `path`."""
    folder, rest = split(path)
    # On Windows, `tempfile` tries name after name in a folder that refuses them all.
    scratch = folder / f".partial-{secrets.token_hex(4)}"
    with failing_as(path):
        scratch.mkdir(mode=0o700)
    try:
        with failing_as(path):
            (scratch / rest).parent.mkdir(parents=True, exist_ok=True)
        yield scratch / rest
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def failing_as(path: Path) -> Iterator[None]:
    """Makes an OSError name `path` in place of its draft."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def move_without_replacing(draft: Path, path: Path) -> None:
    """Gives a file its name. Raises FileExistsError if another process has taken that, however recently."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(draft, path)
    except OSError:
        # FAT, exFAT and many network shares have no hard links. An empty file holds the name for a moment.
        path.touch(mode=0o600, exist_ok=False)
        try:
            draft.replace(path)
        except OSError:
            path.unlink()
            raise


def flush(path: Path) -> None:
    """Returns when a file's bytes, or a folder's names, would outlast a power cut."""
    # Some systems cannot flush a folder. A failure to flush a file means that its bytes may be lost.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
            if os.name == "posix":
                _flush_drive(descriptor)
        finally:
            os.close(descriptor)


def _flush_drive(descriptor: int) -> None:
    """On macOS, `fsync` leaves the bytes in the drive's own cache."""
    import fcntl  # Windows has none

    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on a network share
                raise


def is_within(inner: Path, outer: Path) -> bool:
    """Whether `inner` is `outer` or lies under it, even if neither exists yet.

    The file system is asked, because those of macOS and Windows take `Out` and `out` for one name.
    """
    inner, outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    if os.path.lexists(outer):
        return any(_is_same(path, outer) for path in (inner, *inner.parents))
    (inner_folder, inner_rest), (outer_folder, outer_rest) = split(inner), split(outer)
    depth = len(outer_rest.parts)
    if len(inner_rest.parts) < depth or not _is_same(inner_folder, outer_folder):
        return False
    with hidden(outer) as trial, failing_as(outer):
        trial.mkdir()
        return os.path.lexists(trial.parents[depth - 1].joinpath(*inner_rest.parts[:depth]))


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError):  # one is missing
        if first.stat().st_ino:  # some network drives give every file the number 0
            return first.samefile(second)
    return first == second
