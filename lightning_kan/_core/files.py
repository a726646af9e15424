"""Local paths and fsspec URLs, written so that a reader, or a crash, meets the old content or all of the new."""

import errno
import functools
import glob
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upath import UPath
else:

    class _MatchesUPaths(type):
        def __instancecheck__(cls, value: object) -> bool:
            return (upath := sys.modules.get("upath")) is not None and isinstance(value, upath.UPath)

    class UPath(metaclass=_MatchesUPaths):
        """Stands in for `upath.UPath` in annotations and `isinstance`, so that only a URL needs that package."""


AnyPath = Path | UPath
"""A local `Path`, or a `UPath` for an fsspec URL. Both have `open`, `exists`, `glob`, `/` and the like."""

PathName = str | os.PathLike[str] | UPath
"""What `as_path` takes."""

_ERRNOS: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}


def as_path(name: PathName) -> AnyPath:
    """Return the path that a user's name stands for. It is a `Path` for anything local, `file://` included."""
    if not isinstance(name, UPath) and "://" not in str(name):
        return Path(name).expanduser()
    import upath

    try:
        path = name if isinstance(name, UPath) else upath.UPath(str(name))
        return Path(path.path) if path.protocol in ("", "file", "local") else path.fs and path
    except ImportError as error:  # fsspec's message names the package to install.
        raise ModuleNotFoundError(f"cannot open '{name}': {error}") from error


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | UPath)


@contextmanager
def reaching(path: AnyPath, verb: str) -> Iterator[None]:
    """Surround calls to a remote `path`: they see it as it is now, and any failure is an `OSError` that names it.

    fsspec would otherwise answer from listings that it made before another process wrote. A local path needs neither.
    """
    if isinstance(path, Path):
        yield
        return
    try:
        path.fs.invalidate_cache()
        yield
    except Exception as error:  # Each backend has classes of its own, as for missing credentials.
        code = getattr(error, "errno", None) or _ERRNOS.get(type(error), errno.EIO)
        reason = getattr(error, "strerror", None) or str(error)
        if reason in ("", path.path, str(path)):
            reason = os.strerror(code)
        raise OSError(code, f"could not {verb} {path}: {reason}") from error


@contextmanager
def replacing(path: AnyPath, *, text: bool = False) -> Iterator[IO[Any]]:
    """Yield a new file that takes the place of `path` once the block has ended well and the bytes are stored.

    On any failure `path` is left as it was. An `OSError` is raised again with `path` in its message. For a URL the file
    is a temporary local one, which is then uploaded.
    """
    options: dict[str, Any] = {"mode": "x", "encoding": "utf-8", "newline": ""} if text else {"mode": "xb"}
    if not isinstance(path, Path):
        with tempfile.TemporaryDirectory(prefix="lightning-kan-") as folder:
            with _writing(path), open(local := Path(folder, path.name), **options) as file:
                yield file
            _upload(local, path)
        return
    partial = path.with_name(_partial_name(path))
    try:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def local_copy(path: AnyPath, *, keep: bool = True) -> Iterator[Path]:
    """Yield a local file with the content of `path`, which for a local path is itself.

    With `keep`, the process holds on to its last few downloads, and uses one again while the remote file is unchanged.
    """
    if isinstance(path, Path):
        yield path
        return
    with reaching(path, "read"):
        if (details := path.fs.info(path.path))["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "it is a folder: name a file in it")
        download = _kept_download(path, str(details)) if keep else _Download(path)
    yield download.file


def make_folder(folder: AnyPath) -> None:
    """Create a folder. An object store has none to create, so there a trial write shows that it can be used."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        return
    _refuse_pattern(folder)
    # `mkdir` would create a bucket whose name was mistyped.
    with tempfile.NamedTemporaryFile() as empty, reaching(folder, "write to"):
        folder.fs.put_file(empty.name, trial := (folder / _partial_name(folder)).path)
        folder.fs.rm(trial)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    if isinstance(source, UPath) and isinstance(target, UPath) and source.fs is target.fs:
        with reaching(target, "write"), suppress(NotImplementedError):  # Not every server can copy by itself.
            target.fs.cp_file(source.path, target.path)
            return
    with local_copy(source) as local, local.open("rb") as old, replacing(target) as new:
        shutil.copyfileobj(old, new)


def remove_file(path: AnyPath) -> None:
    with reaching(path, "remove"):
        path.unlink(missing_ok=True)


def remove_partial_files(folder: AnyPath, names: str = "*") -> None:
    """Remove what a killed process left of files whose names match. Nobody may be writing such files there now."""
    with reaching(folder, "list"):
        paths: list[AnyPath] = [*folder.glob(f".{names}.{'?' * 8}.partial")]
    for path in paths:
        remove_file(path)


def set_aside(folder: AnyPath, paths: list[AnyPath]) -> AnyPath | None:
    """Move an earlier run's files into a new `earlier-N` folder inside `folder`, and return it."""
    if not paths:
        return None
    number = 1
    with reaching(folder, "list"):
        while (target := folder / f"earlier-{number}").exists():
            number += 1
    make_folder(target)
    for path in paths:
        if isinstance(path, Path):
            path.rename(str(target / path.name))
        else:
            assert isinstance(target, UPath)
            with reaching(path, "move"):
                _move(path, target / path.name)
    return target


def _move(source: UPath, target: UPath) -> None:
    """Move file by file, since fsspec's recursive move fails on a folder that is only a prefix of its files' names."""
    if not source.is_dir():
        source.fs.mv(source.path, target.path)
        return
    make_folder(target)
    for path in [*source.iterdir()]:
        _move(path, target / path.name)
    if source.exists() and not source.fs.find(source.path):
        source.fs.rm(source.path, recursive=True)


class _Download:
    """A temporary copy of a remote file, which is removed with this object or at exit."""

    def __init__(self, path: UPath) -> None:
        self.file = Path(tempfile.mkdtemp(prefix="lightning-kan-"), f"copy{path.suffix}")
        weakref.finalize(self, shutil.rmtree, self.file.parent, ignore_errors=True)
        path.fs.get_file(path.path, str(self.file))


@functools.lru_cache(maxsize=4)
def _kept_download(path: UPath, version: str) -> _Download:
    return _Download(path)


def _upload(local: Path, path: UPath) -> None:
    """Upload under another name first, since not every file system hides an upload until it is whole."""
    _refuse_pattern(path)
    partial = path.with_name(_partial_name(path)).path
    with reaching(path, "write"):
        try:
            path.fs.put_file(str(local), partial)
            path.fs.mv(partial, path.path)
        except BaseException:
            with suppress(Exception):
                path.fs.rm(partial)
            raise


def _refuse_pattern(path: UPath) -> None:
    if glob.has_magic(path.path):  # fsspec would move and remove whichever files match it.
        raise ValueError(f"cannot write to '{path}': fsspec reads *, ? and [ as a pattern, so choose a name without")


def _partial_name(path: AnyPath) -> str:
    return f".{path.name}.{uuid.uuid4().hex[:8]}.partial"


@contextmanager
def _writing(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror or error}") from error
