"""Lets an `.npy` matrix of float32 or float16 serve as shards where it lies: each row is already a record."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lightning_kan._core.ahead import mapped_ahead, usable_cores
from lightning_kan._core.partition import steps
from lightning_kan.data.io import Source
from lightning_kan.data.io.manifest import MANIFEST, Column, Manifest
from lightning_kan.data.io.table import rows_in_a_chunk
from lightning_kan.data.shards.survey import SAMPLE_ROWS, Extent
from lightning_kan.data.shards.writing import AsideWriter, laid_out


class UnsuitableError(Exception):
    """The matrix holds numbers that only a conversion can store, or refuse by their place."""


def matrix_of(source: Source) -> np.ndarray | None:
    """Returns the source's mapped matrix, if it is one local file whose rows can be records."""
    matrix = source.matrix
    if matrix is None or not isinstance(source.files[0], Path) or not matrix.flags.c_contiguous:
        return None
    return matrix if matrix.dtype.str in ("<f2", "<f4") and matrix[:1].nbytes % 4 == 0 and len(matrix) else None


def describe(source: Source, matrix: np.ndarray, folder: Path) -> None:
    """Reads the matrix once, and writes into `folder` a manifest that points to it."""
    from lightning_kan.data.shards import packing

    (rows, width), first, single = matrix.shape, next(source.chunks()), matrix.itemsize == 4
    columns = [Column(name, "number", offset=[0.0], scale=[1.0], single=single, typed=True) for name in first.names]
    head = matrix[:SAMPLE_ROWS]
    manifest: Manifest = laid_out(columns, (head == head.round()).all(0).tolist(), first, matrix.dtype.name, rows)
    manifest.shard_rows, manifest.piece_rows, manifest.lies_in = rows, 0, str(Path(str(source.files[0])).resolve())
    records = matrix.reshape(-1).view(manifest.record)

    def survey(part: slice) -> tuple[slice, np.ndarray, np.ndarray]:
        extent, gaps = np.stack([np.full(width, np.inf), np.full(width, -np.inf)]), np.zeros(width, np.int32)
        packing.survey(records[part].ctypes.data, part.stop - part.start, not single, extent, gaps)
        return part, extent, gaps

    low, high, gaps = np.full(width, np.inf), np.full(width, -np.inf), np.zeros(width, bool)
    with ExitStack() as stack:
        aside = AsideWriter(lambda name: (folder / name).open("wb"), manifest, stack)
        for part, extent, flags in mapped_ahead(survey, steps(rows, rows_in_a_chunk(width)), usable_cores()):
            low, high, gaps = np.fmin(low, extent[0]), np.fmax(high, extent[1]), gaps | (flags > 0)
            aside.write(records[part])
    for column in columns:
        if not (whole := Extent(low[column.span], high[column.span], gaps[column.span])).suits(column, manifest.dtype):
            raise UnsuitableError
        whole.describe(column)
        column.empty = bool(low[column.start] > high[column.start])
    (partial := folder / ".partial").write_text(manifest.to_json(), encoding="utf-8")
    os.replace(partial, folder / MANIFEST)
