"""Keeping a second fit out of a run folder that is in use. A run that was killed never keeps one out."""

import errno
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_kan._core.files import AnyPath, make_folder, reaching, remove_file

log = logging.getLogger(__name__)

LOCK = ".lock"
_SECONDS_BETWEEN_RENEWALS, _RENEWALS_MISSED = 5.0, 6


def locked(folder: AnyPath) -> AbstractContextManager[Callable[[], None]]:
    """Hold the folder, and yield a function that raises if another fit has taken it over meanwhile.

    Raises `OSError` if another fit holds it.
    """
    return _with_file_lock(folder) if isinstance(folder, Path) else _with_lease(folder)


@contextmanager
def _with_file_lock(folder: Path) -> Iterator[Callable[[], None]]:
    """The system releases this lock however the process ends. A new folder that stays empty is removed."""
    is_new = not folder.exists()
    make_folder(folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise _in_use(folder) from None
        try:
            yield lambda: None
        finally:
            with suppress(OSError):
                (folder / LOCK).unlink()
                if is_new:
                    folder.rmdir()


@contextmanager
def _with_lease(folder: AnyPath) -> Iterator[Callable[[], None]]:
    """An object store has no locks. The holder keeps changing a file, so one that stays the same is a dead run's.

    No clocks are compared, since those of two machines may differ.
    """
    path, holder, ended = folder / LOCK, uuid.uuid4().hex, threading.Event()
    assert not isinstance(path, Path)

    # Each is one request. An open file takes several, and fails or is empty if a renewal falls between them.
    def read() -> str:
        with suppress(FileNotFoundError), reaching(path, "read"):
            return bytes(path.fs.cat_file(path.path)).decode()
        return ""

    def write() -> None:
        with reaching(path, "write"):
            path.fs.pipe_file(path.path, f"{holder} {uuid.uuid4().hex}".encode())

    def is_taken_over() -> bool:
        return not read().startswith(holder)

    def renew() -> None:
        while not ended.wait(_SECONDS_BETWEEN_RENEWALS):
            with suppress(OSError):  # The next try may get through.
                if is_taken_over():
                    return
                write()

    def check() -> None:
        if is_taken_over():
            raise OSError(
                errno.EBUSY, f"another fit took over the run folder '{folder}', so its files may be of either"
            )

    make_folder(folder)
    if found := read():
        patience = _RENEWALS_MISSED * _SECONDS_BETWEEN_RENEWALS
        log.warning("%s is locked. Waiting up to %g seconds to see whether that fit still runs.", folder, patience)
        for _ in range(_RENEWALS_MISSED):
            time.sleep(_SECONDS_BETWEEN_RENEWALS)
            if read() not in (found, ""):
                raise _in_use(folder)
    write()
    (renewing := threading.Thread(target=renew, name="run-folder-lease", daemon=True)).start()
    try:
        yield check
    finally:
        ended.set()
        renewing.join()
        with suppress(OSError):  # It then runs out.
            if not is_taken_over():
                remove_file(path)


def _in_use(folder: AnyPath) -> OSError:
    return OSError(errno.EBUSY, f"another fit is using the run folder '{folder}': choose another, or let that one end")
