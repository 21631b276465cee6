"""The one way in which a file is written: it changes whole or not at all."""

import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

PathLike = str | os.PathLike[str]
_FAILED = "; cannot write"


def is_same_file(first: Path, second: Path) -> bool:
    """By any path or link. Neither need exist yet."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return _real(first) == _real(second)


def check_writable(path: PathLike, apart_from: Iterable[Path] = ()) -> Path:
    """Find out before the work, by trying. `apart_from` has the other files that the work uses."""
    path = Path(path)
    for other in apart_from:
        if is_same_file(path, other):
            raise ValueError(f"writing {path} would overwrite {other}, which this command needs")
        if _real(other) in _real(path).parents:
            raise ValueError(
                f"{path} cannot be written, since {other} is to be a file, not a folder"
            )
    with _draft(path):
        if _is_open_elsewhere(path):
            raise PermissionError(f"{path} is open in a program; close it, or give another name")
        return path


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A new file that takes the place of `path`, with its permissions, only once it is whole."""
    with _draft(Path(path)) as draft:
        yield draft
        _sync(draft)
        _real(path).parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.replace(_real(path))
        except PermissionError:
            with _set_aside(Path(path)) as folder:
                draft.replace(folder / Path(path).name)


def replace_together(contents: Mapping[Path, bytes], stale: Collection[Path] = ()) -> None:
    """Write all of these files and delete the `stale` ones, or else leave all as they were."""
    for held in filter(_is_open_elsewhere, (*contents, *stale)):
        with _set_aside(held) as folder:
            for path, content in contents.items():
                (folder / path.name).write_bytes(content)
    asides = []
    with ExitStack() as undo:
        with ExitStack() as drafts:
            for path, content in contents.items():
                draft = drafts.enter_context(replacing(path))
                draft.write_bytes(content)
                _sync(draft)
            # All the old files go before a new one comes, so not even a kill leaves a mixture.
            for path in (*map(_real, contents), *stale):
                if path.exists():
                    asides.append(_draft_name(path))
                    undo.callback(_put_back, asides[-1], path)
                    path.rename(asides[-1])
                else:
                    undo.callback(path.unlink, missing_ok=True)
        undo.pop_all()
    for aside in asides:
        aside.unlink(missing_ok=True)


def _is_open_elsewhere(path: Path) -> bool:
    """Windows moves no file that is open, even onto itself. Other systems do not mind."""
    try:
        os.rename(_real(path), _real(path))  # noqa: PTH104
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


@contextmanager
def _set_aside(held: Path) -> Iterator[Path]:
    """A folder for finished work that cannot replace `held`, and then the error that names it."""
    yield (folder := Path(tempfile.mkdtemp(prefix="unsaved-", dir=_real(held).parent)))
    raise PermissionError(f"{held} is open in a program, so the new results are in {folder}")


def _put_back(aside: Path, path: Path) -> None:
    with suppress(FileNotFoundError):
        aside.replace(path)


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """An empty file that can be moved to `path`, and that goes again unless it is."""
    try:
        old, draft = _replaceable(path), _draft_name(_real(path))
        for left in draft.parent.glob(f".{draft.name.split('.')[1]}.*.partial"):
            with suppress(OSError), left.open("rb+") as file:
                if _lock(file):  # Its writer was killed.
                    left.unlink()
        try:
            with _held(draft, 0o600 if old else 0o666):
                if old:
                    _copy_permissions(path, old, draft)
                yield draft
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        if error.errno is None or str(error.strerror).endswith(_FAILED):
            raise
        raise OSError(error.errno, f"{error.strerror}{_FAILED}", str(path)) from error


def _draft_name(path: Path) -> Path:
    """In the nearest folder that exists, so that a failure leaves no new folder either."""
    folder = next(parent for parent in path.parents if parent.exists())
    return folder / f".{zlib.crc32(os.fsencode(path.name)):08x}.{uuid4().hex}.partial"


def _replaceable(path: Path) -> os.stat_result | None:
    try:
        old = path.stat()
    except FileNotFoundError:
        return None
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if not path.is_file():
        raise OSError(f"{path} is a device or a pipe; give the name of a file")
    if not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only; make it writable, or give another name")
    folder = _real(path).parent.stat()
    if folder.st_mode & stat.S_ISVTX and os.geteuid() not in (0, old.st_uid, folder.st_uid):
        raise PermissionError(f"{path} is another user's, in a shared folder; give another name")
    return old


@contextmanager
def _held(draft: Path, mode: int) -> Iterator[None]:
    """Create it, and lock it so that no other writer takes it for litter."""
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if not _lock(file, wait=True):
            file.close()  # Windows moves no open file.
        if draft.exists():
            yield
            return
    with _held(draft, mode):  # Another writer was quicker than the lock.
        yield


def _lock(file: BinaryIO, *, wait: bool = False) -> bool:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _copy_permissions(path: Path, old: os.stat_result, draft: Path) -> None:
    if sys.platform != "win32":
        for owner in (-1, old.st_uid):  # Only root may give a file away.
            with suppress(OSError):
                os.chown(draft, owner, old.st_gid)
    if draft.stat().st_gid != old.st_gid:  # The old group's rights are not for another group.
        draft.chmod(old.st_mode & 0o707)
    else:
        with suppress(PermissionError):  # Some file systems keep no modes.
            shutil.copystat(path, draft)


def _sync(draft: Path) -> None:
    with draft.open("ab") as file:
        os.fsync(file.fileno())


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(path))
