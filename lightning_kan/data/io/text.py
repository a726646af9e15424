"""The text of a file, in blocks of whole lines."""

import codecs
import logging
import math
from collections.abc import Iterator

from lightning_kan.data.errors import MAX_CELL_BYTES, MAX_LINE_CHARACTERS, DataError
from lightning_kan.data.io.files import File

log = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 25
_PIECE_BYTES = 1 << 20


def read_text(file: File, encoding: str | None, usual: str) -> Iterator[str]:
    """Yield a file's text in pieces. With no `encoding` it is Unicode, or else in the `usual` one.

    Raises DataError for bytes that are no text, or for a line beyond the limit.
    """
    try:
        decoder, line, first = encoding and codecs.getincrementaldecoder(encoding)(), 0, True
        with file.open() as stream:
            while piece := stream.read(_PIECE_BYTES):
                if not decoder and (b"\0" in piece or not piece.isascii()):  # Until here, all encodings agree.
                    piece += stream.read(_PIECE_BYTES)  # The first telling byte may be its last.
                    decoder = codecs.getincrementaldecoder(_detect(piece, file, usual))()
                text = decoder.decode(piece) if decoder else piece.decode()
                ends = [at for at in (text.find("\n"), text.find("\r")) if at >= 0]
                if line + min(ends, default=len(text)) >= MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{file.origin} has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the limit; "
                        "give a table with one row on each line"
                    )
                line = len(text) - _after_last_line(text, len(text)) + (0 if ends else line)
                yield text.removeprefix("\ufeff") if first else text
                first = False
        if decoder:
            decoder.decode(b"", final=True)
    except LookupError as error:
        raise DataError(f"csv.encoding {encoding!r} is unknown; give a Python codec, such as 'cp1251'") from error
    except UnicodeError as error:
        raise DataError(f"{file.origin} is not readable text ({error}); give a table, or set csv.encoding") from error


def _detect(piece: bytes, file: File, usual: str) -> str:
    from charset_normalizer import from_bytes

    wide = piece.count(0) > len(piece) / 3
    if len(piece) == 2 * _PIECE_BYTES and b"\0" not in piece:  # It may end within a character.
        piece = piece[:-4] + piece[-4:].rstrip(bytes(range(0x80, 0xC0)))[:-1]
    candidates = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if wide else ["utf_8", usual])]
    matches = from_bytes(piece, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    # Valid UTF-8 is UTF-8. By looks alone, cells such as "€5" would pass for Windows-1252.
    found = min(matches, key=lambda match: (not match.bom, "utf_8" not in match.could_be_from_charset), default=None)
    if found is None:
        raise DataError(
            f"{file.origin} is a binary file, or text that is neither Unicode nor {usual}, as it starts with "
            f"{file.head[:8]!r}; give a CSV or Parquet file, or set csv.encoding"
        )
    if not found.encoding.startswith("utf"):
        log.info("%s is not UTF-8, so it is read as %s; set csv.encoding to change that", file.origin, usual)
    return found.encoding


def in_blocks(pieces: Iterator[str], *, quotes: bool = True) -> Iterator[str]:
    """Join pieces of text into blocks of whole lines that, with `quotes`, end outside any."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) <= CHUNK_CHARACTERS:
            continue
        text, held = "".join(held), []
        while len(text) > CHUNK_CHARACTERS and (end := _end_of_block(text, quotes)):
            block, text = text[:end], text[end:]
            yield block
            del block
        held, size = [text], len(text)
    if text := "".join(held).removesuffix("\x1a"):  # DOS programs end a file with Ctrl-Z.
        del held
        yield text


def _end_of_block(text: str, quotes: bool) -> int:
    """Return where the first block ends, or 0 if more text is needed."""
    usual = end = _after_last_line(text, CHUNK_CHARACTERS) or _after_last_line(text, len(text) - 1)
    usual = end = end + (text[end - 1 : end + 1] == "\r\n")
    # A quote that is still open a whole cell's length earlier is only a character, as in 5" disk.
    open_quotes = text.count('"', 0, end) if quotes else 0
    while open_quotes % 2 and usual - end <= MAX_CELL_BYTES:
        earlier = _after_last_line(text, text.rfind('"', 0, end))
        open_quotes, end = open_quotes - text.count('"', earlier, end), earlier
    return end if usual - end <= MAX_CELL_BYTES else usual


def _after_last_line(text: str, end: int) -> int:
    newline = text.rfind("\n", 0, end)
    return max(newline, text.rfind("\r", newline + 1, end)) + 1


def count_lines(text: str) -> int:
    """Return the number of line ends."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
