"""Sparse matrices: SciPy's, in memory or as `save_npz` writes them."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_kan._core.partition import even_part
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.table import CHUNK_VALUES
from lightning_kan.data.matrices.source import MISSING_GENOTYPE, MatrixSource, numpy_type


class SparseSource(MatrixSource):
    """Holds a CSR or CSC matrix. Its "lines" are the rows or the columns, whichever it is compressed along."""

    def __init__(self, matrix: Any, origin: str) -> None:
        super().__init__(origin, matrix.shape, matrix.dtype, matrix.nnz)
        self._axis = int(matrix.format == "csc")
        self._matrix = matrix.T if self._axis else matrix.tocsr()
        self._starts: np.ndarray = self._matrix.indptr

    def row_shares(self, ranks: int) -> list[slice]:
        if self._axis:
            return super().row_shares(ranks)
        costs = self._starts + np.arange(len(self._starts))
        ends = np.searchsorted(costs, np.arange(ranks + 1) * int(costs[-1]) // ranks).tolist()
        return [*map(slice, ends[:-1], ends[1:])]

    def read(self, part: slice, axis: int, dtype: torch.dtype | None = None) -> Any:
        from scipy import sparse

        kind = numpy_type(dtype or self.float_type)
        if part.start == part.stop:
            return sparse.csr_array((0, self.shape[1 - axis]), dtype=kind)
        if axis == self._axis:
            return _as_floats(next(self._lines([part])), kind)
        pieces = [_as_floats(lines[:, part], kind) for lines in self._lines(self._chunks())]
        return sparse.vstack(pieces, format="csr").T.tocsr()

    def blocks(self, columns: np.ndarray | None = None) -> Iterator[Any]:
        for rows in [self.read(slice(0, self.shape[0]), 0)] if self._axis else self._lines(self._chunks()):
            yield _as_floats(rows if columns is None else rows[:, columns], np.dtype(np.float64))

    def entry_chunks(self, rank: int, ranks: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the rows, columns and values of one rank's share of the stored entries."""
        chunks = (chunks := self._chunks())[even_part(len(chunks), ranks, rank)]
        for part, lines in zip(chunks, self._lines(chunks), strict=True):
            places = np.repeat(np.arange(part.start, part.stop), np.diff(lines.indptr)), lines.indices.astype(np.int64)
            yield places[self._axis], places[1 - self._axis], lines.data

    def _chunks(self) -> list[slice]:
        cuts = np.searchsorted(self._starts, np.arange(0, self._starts[-1], CHUNK_VALUES // 8))
        ends = np.unique([0, *cuts, len(self._starts) - 1]).tolist()
        return [*map(slice, ends[:-1], ends[1:])]

    def _lines(self, parts: list[slice]) -> Iterator[Any]:
        return (self._matrix if part == slice(0, self._matrix.shape[0]) else self._matrix[part] for part in parts)


class NpzSource(SparseSource):
    """Reads a run of lines out of the archive without holding the rest."""

    def __init__(self, path: Path, origin: str) -> None:
        with np.load(path, allow_pickle=False) as archive:
            self._axis, self._starts = int(archive["format"].item() in ("csc", b"csc")), archive["indptr"]
            shape = tuple(archive["shape"].tolist())
        self._path = path
        with zipfile.ZipFile(path) as file, file.open("data.npy") as member:
            MatrixSource.__init__(self, origin, shape, _read_header(member), int(self._starts[-1]))

    def _lines(self, parts: list[slice]) -> Iterator[Any]:
        from scipy.sparse import csr_array

        width = self.shape[1 - self._axis]
        try:
            with zipfile.ZipFile(self._path) as file, file.open("data.npy") as data, file.open("indices.npy") as places:
                members = [(member, _read_header(member), member.tell()) for member in (data, places)]
                for part in parts:
                    starts = self._starts[part.start : part.stop + 1]
                    arrays = [_read_run(*member, int(starts[0]), int(starts[-1])) for member in members]
                    lines = csr_array((*arrays, starts - starts[0]), shape=(len(starts) - 1, width))
                    lines.check_format(full_check=True)
                    yield lines
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{self.origin} is truncated or damaged ({error}); save it again") from error


def _as_floats(lines: Any, kind: np.dtype) -> Any:
    floats = lines.astype(kind, copy=False)
    if lines.dtype == np.int8:
        floats.data[floats.data == MISSING_GENOTYPE] = np.nan
    return floats


def _read_header(member: Any) -> np.dtype:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(member) == (1, 0) else formats.read_array_header_2_0
    return read(member)[2]


def _read_run(member: Any, dtype: np.dtype, offset: int, start: int, stop: int) -> np.ndarray:
    member.seek(offset + start * dtype.itemsize)
    out = np.empty(stop - start, dtype.newbyteorder("="))
    for first in range(0, len(out), CHUNK_VALUES // 8):
        piece = out[first : first + CHUNK_VALUES // 8]
        piece[:] = np.frombuffer(member.read(piece.nbytes), dtype, len(piece))
    return out
