"""The lines of a text file, which may be gzipped and in any usual encoding."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from lightning_kan.data import limits
from lightning_kan.data.errors import DataError

log = logging.getLogger(__name__)

GZIP = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(file: Path | bytes, origin: str, encoding: str | None, fallback: str) -> Iterator[str]:
    """Yields each line with its ending. `fallback` is the encoding of a file that is not Unicode.

    Raises DataError for a file that is binary, damaged or not in that encoding.
    """
    try:
        encoding = _find_encoding(file, origin, encoding, fallback)
        with io.TextIOWrapper(_open(file), encoding, newline="") as text:
            line = text.readline(limits.LINE_CHARACTERS).removeprefix("\ufeff")
            if len(re.findall("[\x00-\x08\x0e-\x19]", head := line[:4096])) > len(head) / 20:
                raise DataError(f"{origin} is a binary file that starts with {head[:8]!r}; give a CSV or Parquet file")
            while line:
                if len(line) >= limits.LINE_CHARACTERS:
                    raise DataError(
                        f"{origin} has a line of over {limits.LINE_CHARACTERS:,} characters, which is the limit; "
                        "give a table with one row on each line"
                    )
                yield line.removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z.
                line = text.readline(limits.LINE_CHARACTERS)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{origin} is a truncated or damaged gzip file ({error}); copy it again") from error
    except LookupError as error:
        raise DataError(f"csv.encoding {encoding!r} is unknown; give a Python codec, such as 'cp1251'") from error
    except UnicodeError as error:
        raise DataError(f"{origin} is not readable text ({error}); give a table, or set csv.encoding") from error


def _open(file: Path | bytes) -> IO[bytes]:
    if isinstance(file, bytes):
        return cast(IO[bytes], gzip.open(io.BytesIO(file))) if file.startswith(GZIP) else io.BytesIO(file)
    with file.open("rb") as stream:
        zipped = stream.read(2) == GZIP
    return cast(IO[bytes], gzip.open(file)) if zipped else file.open("rb")


def _find_encoding(file: Path | bytes, origin: str, given: str | None, fallback: str) -> str:
    if given is not None:
        return given
    with _open(file) as stream:
        head = block = stream.read(4096)
        if marked := next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
            return marked
        if head.count(0) > len(head) / 3:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        if len(re.findall(rb"[\x00-\x08\x0e-\x19]", head)) > len(head) / 20:
            raise DataError(f"{origin} is a binary file that starts with {head[:8]!r}; give a CSV or Parquet file")
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block:
                decoder.decode(block)
                block = stream.read(1 << 20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            log.info("%s is not UTF-8, so it is read as %s; set csv.encoding to change that", origin, fallback)
            return fallback
    return "utf-8"
