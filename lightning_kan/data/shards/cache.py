"""Converts a table that is too large for memory, once, into the user's cache folder."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.encoding.encoders import Feature, OneHot, Ordinal
from lightning_kan.data.errors import DataError
from lightning_kan.data.io import Source
from lightning_kan.data.io.cache import cache_folder, digest, entry, held, identity, make_room
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.manifest import FORMAT, MANIFEST, Column, Manifest
from lightning_kan.data.io.values import interpret
from lightning_kan.data.shards.convert import write_shards
from lightning_kan.data.shards.in_place import UnsuitableError, describe, matrix_of
from lightning_kan.data.shards.writing import Kinds

log = logging.getLogger(__name__)

LARGE_BYTES = 1 << 29
_ROWS_TO_JUDGE_BY = 4096


def is_large(source: Source, max_categories: int) -> bool:
    """Whether a source would take too much memory, with its text as the one-hot columns that its first rows suggest."""
    if source.size > LARGE_BYTES:
        return True
    if source.size * max_categories <= LARGE_BYTES:
        return False
    chunk = next(source.chunks())
    head = replace(chunk, read=lambda position: chunk.read(position)[:_ROWS_TO_JUDGE_BY])
    one_hots = characters = 0
    for name in head.names:
        with suppress(DataError):  # Reading the table will say what is wrong, unless the column is ignored.
            column = head.column(name)
            if pa.types.is_large_string(column.type):
                # Arrow keeps an offset of 8 bytes for a cell, where the file has a separator of 1.
                characters += column.nbytes // len(column) - 7
            if interpret(head, name, max_categories) is None:
                one_hots += min(pc.count_distinct(as_text(column)).as_py(), max_categories)
    rows = source.rows or source.size // 2 // max(characters, 1)
    return bool(source.size + 4 * rows * one_hots > LARGE_BYTES)


def cached_shards(source: Source, choose: Kinds, max_categories: int, *, reuse: bool) -> Path:
    """Returns a folder of shards that hold the source's files as they are now, converting them if need be.

    With `reuse`, `choose` must describe every column, and any cached shards that can serve those are taken. They
    stay in the cache while the returned path, or a `Store` of it, lives.
    """
    first = next(source.chunks())
    kinds = choose(first)
    stem = digest(FORMAT, [*map(identity, source.files)], first.names, first.options)
    # A resumed fit, or a test of its own table, finds the fit's shards although it is not given the same options.
    if reuse:
        for folder in sorted(cache_folder().glob(f"{stem}-*")):
            with suppress(FileNotFoundError):  # It is not whole yet, or has just been dropped.
                serves = all(map(_serves, Manifest.read(folder).columns, kinds))
                if serves and ((folder := held(folder)) / MANIFEST).exists():
                    return folder

    def convert(folder: Path) -> None:
        log.warning("%s is converted once to shards in %s, which may be deleted later", source.origin, folder)
        write_shards(source, folder, "float32", lambda _: kinds, max_categories, make_room)

    return entry(f"{stem}-{digest(kinds, int(max_categories))}", MANIFEST, convert)


def shards_in_place(source: Source) -> Path | None:
    """Returns a folder that describes the source as shards with no copy of its rows, if it is an `.npy` that can be."""
    if (matrix := matrix_of(source)) is None:
        return None
    name = f"{digest('in place', FORMAT)}-{digest(identity(source.files[0]))}"
    with suppress(UnsuitableError):
        return entry(name, MANIFEST, lambda folder: describe(source, matrix, folder))
    return None


def storage_for(feature: Feature) -> Column:
    """How a column must be stored for this encoder to read it."""
    if isinstance(feature, OneHot | Ordinal):
        return Column(feature.column, "text")
    offset = [0.0] * feature.size
    return Column(feature.column, feature.kind, offset=offset, single=feature.single, style=feature.style)


def _serves(stored: Column, wanted: Column | None) -> bool:
    assert wanted is not None, "a fitted preprocessing says what it needs of every column"
    if wanted.kind == "date" and stored.style != wanted.style:
        return False
    if wanted.kind in ("omitted", stored.reads_as):
        return True
    return (stored.kind, len(stored.offset)) == (wanted.kind, len(wanted.offset))
