"""The size-limited cache on local disk, which holds converted tables and copies of remote files.

An entry is a folder, whose modification time is that of its last use. Each reader holds a shared `flock` on a file in
it, which the system releases however the reader ends. Only whoever gets that lock exclusively may drop the entry.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
import uuid
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from filelock import FileLock

from lightning_kan._core.files import AnyPath
from lightning_kan._core.sizes import parse_bytes, show_bytes
from lightning_kan.data.errors import DataError

log = logging.getLogger(__name__)

SIZE_VARIABLE, DEFAULT_SIZE = "LIGHTNING_KAN_CACHE_SIZE", "50GB"
_READERS, _WRITER = ".readers", ".lock"
# Two digests. Whatever else a user keeps in the folder is neither counted nor dropped.
_ENTRY = re.compile(r"[0-9a-f]{12}-[0-9a-f]{12}")

if TYPE_CHECKING:
    _LocalPath = Path
else:
    _LocalPath = type(Path())  # Before Python 3.12, `Path` itself cannot be extended.


class _HeldPath(_LocalPath):
    """A path that keeps its entry in the cache for as long as this object, or an unpickled copy of it, lives."""

    def __reduce__(self) -> tuple[Any, ...]:
        return held, (Path(self),)


def cache_folder() -> Path:
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-kan").resolve()


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=asdict, sort_keys=True).encode()).hexdigest()[:12]


def identity(path: AnyPath) -> tuple[str, int, int | str]:
    """A file's full name, its size, and a mark that changes when its content does."""
    if isinstance(path, Path):
        return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns
    path.fs.invalidate_cache(path.path)  # A listing that fsspec remembers may be older than the file.
    details = path.fs.info(path.path)
    return str(path), details["size"] or 0, str(details)


def read_bytes(path: AnyPath, count: int | None = None) -> bytes:
    """A file's bytes as they are now, or the first `count` of them, with none of an open remote file's read-ahead."""
    if not isinstance(path, Path):
        return bytes(path.fs.cat_file(path.path, start=None if count is None else 0, end=count))
    with path.open("rb") as file:
        return file.read(count)


def cached_copy(path: AnyPath) -> Path:
    """Returns a local file as it is, and for a remote one its copy in the cache, fetching that if need be.

    The copy has the file's name, and is not dropped while the returned object lives. Raises DataError if the file
    cannot be fetched.
    """
    if isinstance(path, Path):
        return path

    def fetch(folder: Path) -> None:
        make_room(size)
        log.info("Fetching %s (%s) into %s", path, show_bytes(size), folder)
        path.fs.get_file(path.path, str(partial := folder / ".partial"))
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(folder / path.name)

    try:
        name, size, version = identity(path)
        folder = entry(f"{digest(name)}-{digest(version)}", path.name, fetch)
    except DataError:
        raise
    except FileNotFoundError as error:
        raise DataError(f"file {str(path)!r} not found; check the URL") from error
    except Exception as error:  # Each store's client has exceptions of its own.
        raise DataError(f"cannot copy {str(path)!r} into {str(cache_folder())!r} ({error})") from error
    return held(folder / path.name)


def entry(name: str, last: str, fill: Callable[[Path], object]) -> Path:
    """Returns an entry's folder, `held`. If that lacks the file `last`, one caller runs `fill` and the others wait.

    `fill` calls `make_room`, and must make `last` appear only once all else is whole.
    """
    folder = cache_folder() / name
    if (folder / last).exists() and ((found := held(folder)) / last).exists():
        return found
    lock = None
    while lock is None:
        folder.mkdir(parents=True, exist_ok=True)
        lock = _lock(folder, shared=True)
    try:
        with lock, FileLock(folder / _WRITER):
            if not (folder / last).exists():
                fill(folder)
                make_room(0)  # Others may have added entries meanwhile.
            return held(folder)
    except BaseException:
        _drop(folder)
        raise


def held(path: Path) -> Path:
    """Returns an equal path. If it is an entry or a file of one, the entry is not dropped while that object lives."""
    for folder in (path, path.parent):
        if _ENTRY.fullmatch(folder.name):
            with suppress(OSError):  # A cache that is read-only loses nothing either.
                if (lock := _lock(folder, shared=True)) is not None:
                    weakref.finalize(holder := _HeldPath(path), _release, folder, lock)
                    os.utime(folder)
                    return holder
    return path


def make_room(needed: int) -> None:
    """Drops the least recently used entries that nobody reads, until `needed` more bytes fit the limit and the disk."""
    try:
        limit = parse_bytes(os.environ.get(SIZE_VARIABLE) or DEFAULT_SIZE, SIZE_VARIABLE)
    except ValueError as error:
        raise DataError(str(error)) from None
    home, entries = cache_folder(), []
    for folder in home.iterdir():
        if _ENTRY.fullmatch(folder.name):
            with suppress(OSError):  # Another process is dropping it, or renaming its files.
                entries.append((folder.stat().st_mtime_ns, folder, sum(f.stat().st_size for f in folder.rglob("*"))))
    excess = needed + max(sum(size for _, _, size in entries) - limit, -shutil.disk_usage(home).free)
    for _, folder, size in sorted(entries):
        if excess > 0 and _drop(folder):
            log.info("Dropped %s (%s), the least recently used of the cache", folder, show_bytes(size))
            excess -= size


def _lock(folder: Path, *, shared: bool) -> IO[bytes] | None:
    """Returns the entry's open and locked file. None if the entry is gone, or unless `shared`, if it has a reader."""
    with suppress(FileNotFoundError, BlockingIOError), ExitStack() as stack:
        file = stack.enter_context((folder / _READERS).open("a+b"))
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        # It may have been dropped, and even made anew, since the file was opened.
        if os.path.samestat(os.fstat(file.fileno()), (folder / _READERS).stat()):
            stack.pop_all()
            return file
    return None


def _release(folder: Path, lock: IO[bytes]) -> None:
    # Closing, unlike unlocking, leaves the lock to any forked process that shares it.
    with lock, suppress(OSError):
        os.utime(folder)


def _drop(folder: Path) -> bool:
    """Removes an entry unless somebody reads it, and says whether it did."""
    # Renamed first, so that a kill leaves no part of it under its own name, but an entry that is dropped in its turn.
    doomed = folder.with_name(f"{'0' * 12}-{uuid.uuid4().hex[:12]}")
    try:
        if (lock := _lock(folder, shared=False)) is None:
            return False
        with lock:
            if sys.platform == "win32":  # It has no flock, but renames no folder in which a file is open.
                lock.close()
            folder.rename(doomed)
    except OSError:
        return False
    shutil.rmtree(doomed, ignore_errors=True)
    return True
