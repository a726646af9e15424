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

from lightning_kan.data.errors import MAX_LINE_CHARACTERS, DataError

log = logging.getLogger(__name__)

GZIP = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_lines(file: Path | bytes, origin: str, encoding: str | None, fallback: str) -> Iterator[str]:
    """Yields each line with its ending. `fallback` is the encoding of a file that is not Unicode.

    Raises DataError for a file that is binary, damaged or not in that encoding.
    """
    try:
        with _open(file) as stream:
            head = stream.read(4096)
        encoding = encoding or _wide_encoding(head)
        _refuse_binary(head, encoding or "latin-1", origin)
        encoding = encoding or _narrow_encoding(file, origin, fallback)
        with io.TextIOWrapper(_open(file), encoding, newline="") as text:
            line = text.readline(MAX_LINE_CHARACTERS).removeprefix("\ufeff")
            while line:
                if len(line) >= MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{origin} has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the limit; "
                        "give a table with one row on each line"
                    )
                yield line.removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z.
                line = text.readline(MAX_LINE_CHARACTERS)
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


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file's first bytes show either."""
    if marked := next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
        return marked
    if head.count(0) > len(head) / 3:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None


def _refuse_binary(head: bytes, encoding: str, origin: str) -> None:
    text = head.decode(encoding, errors="replace")
    if len(_CONTROL_CHARACTER.findall(text)) > len(text) / 20:
        raise DataError(f"{origin} is a binary file that starts with {head[:8]!r}; give a CSV or Parquet file")


def _narrow_encoding(file: Path | bytes, origin: str, fallback: str) -> str:
    """UTF-8 if the whole file is valid as that, and otherwise `fallback`."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    with _open(file) as stream:
        try:
            while block := stream.read(1 << 20):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            log.info("%s is not UTF-8, so it is read as %s; set csv.encoding to change that", origin, fallback)
            return fallback
    return "utf-8"
