"""Which files a path, a folder or a glob stands for."""

import difflib
import glob
import os
import re
from itertools import takewhile
from pathlib import Path

from lightning_kan.data.errors import DataError, quoted


def find_files(path: Path) -> tuple[Path, list[Path]]:
    """Returns the folder below which the files lie, and the files, with `part-2` before `part-10`.

    A folder stands for its Parquet files, at any depth. Raises DataError where there are none.
    """
    origin = repr(str(path))
    if path.is_dir():
        root, files = path, _parquet_files(path)
        if not files:
            held = quoted(sorted(os.listdir(path))) or "nothing"
            raise DataError(
                f"{origin} is a folder with no Parquet files and no finished shards (it holds {held}); "
                "name one file, or give a glob such as '*.csv'"
            )
    elif path.exists():
        return path.parent, [path]
    elif re.search(r"[*?\[]", str(path)):
        root = Path(*takewhile(lambda part: not re.search(r"[*?\[]", part), path.parts))
        files = [file for name in glob.glob(str(path), recursive=True) if _is_data(file := Path(name), root)]
        if not files:
            raise DataError(f"no file matches {origin}; check the pattern")
    else:
        close = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1) if path.parent.is_dir() else []
        advice = f"did you mean {str(path.with_name(close[0]))!r}?" if close else "check the path"
        raise DataError(f"file {origin} not found; {advice}")
    return root, sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(file)))


def _is_data(file: Path, root: Path) -> bool:
    # Spark and its kin mark their own files, such as _SUCCESS and .crc, in this way.
    marked = any(part.startswith((".", "_")) and "=" not in part for part in file.relative_to(root).parts)
    return not marked and file.is_file()


def _parquet_files(folder: Path) -> list[Path]:
    def is_parquet(file: Path) -> bool:
        with file.open("rb") as stream:
            return file.suffix.lower() in (".parquet", ".pq") or stream.read(4) == b"PAR1"

    return [file for file in folder.rglob("*") if _is_data(file, folder) and is_parquet(file)]
