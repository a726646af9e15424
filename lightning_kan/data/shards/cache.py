"""Converts a table that is too large for memory, once, into the user's cache folder."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.encoding.encoders import Feature, OneHot, Ordinal
from lightning_kan.data.errors import DataError
from lightning_kan.data.io import Source
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.shards import FORMAT, MANIFEST, Column, Manifest
from lightning_kan.data.io.values import interpret
from lightning_kan.data.shards.convert import Kinds, locked, write_shards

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

    With `reuse`, `choose` must describe every column, and any cached shards that can serve those are taken.
    """
    first = next(source.chunks())
    kinds = choose(first)
    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-kan"
    stem = _digest(FORMAT, states, first.names, first.options)
    # A resumed fit, or a test of its own table, finds the fit's shards although it is not given the same options.
    if reuse:
        for manifest in sorted(home.glob(f"{stem}-*/{MANIFEST}")):
            if all(map(_serves, Manifest.read(manifest.parent).columns, kinds)):
                return manifest.parent
    folder = home / f"{stem}-{_digest(kinds, int(max_categories))}"
    if not (folder / MANIFEST).exists():
        with locked(folder):
            if not (folder / MANIFEST).exists():
                log.warning("%s is converted once to shards in %s, which may be deleted later", source.origin, folder)
                write_shards(source, folder, "float32", lambda _: kinds, max_categories)
    return folder


def storage_for(feature: Feature) -> Column:
    """How a column must be stored for this encoder to read it."""
    if isinstance(feature, OneHot | Ordinal):
        return Column(feature.column, "text")
    offset = [0.0] * feature.size
    return Column(feature.column, feature.kind, offset=offset, single=feature.single, style=feature.style)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=asdict, sort_keys=True).encode()).hexdigest()[:12]


def _serves(stored: Column, wanted: Column | None) -> bool:
    assert wanted is not None, "a fitted preprocessing says what it needs of every column"
    if wanted.kind == "date" and stored.style != wanted.style:
        return False
    if wanted.kind in ("omitted", stored.reads_as):
        return True
    return (stored.kind, len(stored.offset)) == (wanted.kind, len(wanted.offset))
