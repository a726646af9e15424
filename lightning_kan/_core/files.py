"""Writing a file so that a reader, or a crash, meets either the old content or all of the new."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from upath import UPath

AnyPath = Path | UPath
"""A local `Path`, or a `UPath` for an fsspec URL. Both have `open`, `exists`, `glob`, `/` and the like."""


def as_path(name: str | os.PathLike[str] | UPath) -> AnyPath:
    """Return the path that a user's name stands for. It is a `Path` for anything local, `file://` included."""
    if not isinstance(name, UPath) and "://" not in str(name):
        return Path(name).expanduser()
    try:
        path = name if isinstance(name, UPath) else UPath(str(name))
        return Path(path.path) if path.protocol in ("", "file", "local") else path.fs and path
    except ImportError as error:  # fsspec's message names the package to install.
        raise ModuleNotFoundError(f"cannot open '{name}': {error}") from error


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | UPath)


@contextmanager
def replacing(path: Path, *, text: bool = False) -> Iterator[IO[Any]]:
    """Yield a new file that takes the place of `path` once the block has ended well and the bytes are on disk.

    On any failure `path` is left as it was. An `OSError` is raised again with `path` in its message.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "x", encoding="utf-8", newline="") if text else open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as old, replacing(target) as new:
        shutil.copyfileobj(old, new)


def set_aside(folder: Path, paths: list[Path]) -> Path | None:
    """Move an earlier run's files into a new `earlier-N` folder inside `folder`, and return it."""
    if not paths:
        return None
    number = 1
    while (target := folder / f"earlier-{number}").exists():
        number += 1
    target.mkdir()
    for path in paths:
        path.rename(target / path.name)
    return target
