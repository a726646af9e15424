"""Reads SciPy sparse matrices, their `.npz` files and LIBSVM text files as tables that are never made dense whole."""

import io
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from tokenize import TokenError
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa

from lightning_kan.data.errors import MAX_COLUMNS, DataError, check_columns, quoted
from lightning_kan.data.io.table import Table, positional_names, rows_in_a_chunk

LABEL = "label"

_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
_LABELS = re.compile(rf"{_NUMBER}(?:,{_NUMBER})*", re.IGNORECASE)
_PAIR = re.compile(rf"(?:\d+|qid):{_NUMBER}", re.IGNORECASE)
_CLOCK = re.compile(r"\d+:[0-5]\d(?:\.\d+)?")
_LINES_TO_JUDGE_BY, _WORDS_TO_JUDGE_BY = 200, 32


@dataclass(frozen=True, eq=False)
class SparseColumns:
    """The `read` of a sparse table. A table whose `read` has been replaced is thus no longer taken for a sparse one.

    Attributes:
        matrix: A CSC array with sorted indices and no duplicates. Positions beyond its columns hold only zeros.
        libsvm: Whether it is from a LIBSVM file, whose labels are its last column.
    """

    matrix: Any
    libsvm: bool

    def __call__(self, position: int) -> pa.Array:
        rows, values = self.entries(position)
        column = np.zeros(self.matrix.shape[0], values.dtype)
        column[rows] = values
        return pa.array(column)

    def entries(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the values that a column stores."""
        matrix = self.matrix
        span = slice(*matrix.indptr[position : position + 2]) if position < matrix.shape[1] else slice(0)
        return matrix.indices[span], matrix.data[span]


class SparseRows:
    """A copy of a sparse matrix of any format, as a table with the columns `x0`, `x1` and so on.

    Raises DataError unless the matrix is 2-D, real and within the limit for columns.

    Attributes:
        origin: What messages call it.
        rows: The number of rows.
    """

    def __init__(self, matrix: Any, origin: str, *, libsvm: bool = False) -> None:
        from scipy.sparse import csc_array

        if matrix.ndim != 2:
            raise DataError(f"{origin} is shaped {matrix.shape}; reshape it to (rows, columns)")
        check_columns(matrix.shape[1], origin)
        if matrix.dtype.kind == "c":
            raise DataError(f"{origin} holds complex numbers; give their real and imaginary parts as columns")
        # Arrow has no long double.
        self._matrix = csc_array(matrix, dtype=np.float64 if matrix.dtype.itemsize > 8 else None, copy=True)
        self._matrix.sum_duplicates()
        self.origin, self._libsvm = origin, libsvm
        self._names = positional_names(matrix.shape[1] - libsvm) + [LABEL] * libsvm
        self.rows: int = matrix.shape[0]

    @classmethod
    def joined(cls, parts: Sequence[Self], origin: str) -> Self:
        """The rows of several files in order. LIBSVM files are padded to the widest; others must be equally wide."""
        from scipy.sparse import csc_array, hstack, vstack

        widest = max(parts, key=lambda part: len(part._names))
        matrices = []
        for part in parts:
            matrix, lacking = part._matrix, len(widest._names) - len(part._names)
            if part._libsvm != widest._libsvm or (lacking and not part._libsvm):
                raise DataError(
                    f"{part.origin} and {widest.origin} differ in their columns; give files with the same columns"
                )
            if lacking:
                matrix = hstack([matrix[:, :-1], csc_array((part.rows, lacking)), matrix[:, -1:]])
            matrices.append(matrix)
        return cls(vstack(matrices), origin, libsvm=widest._libsvm)

    def whole(self) -> Table:
        return self._table(self._matrix)

    def chunks(self) -> Iterator[Table]:
        """Yields the rows in order, as many at a time as of a dense table, since a chunk may be made dense."""
        by_row, step = self._matrix.tocsr(), rows_in_a_chunk(len(self._names))
        return (self._table(by_row[start : start + step].tocsc()) for start in range(0, self.rows, step))

    def _table(self, matrix: Any) -> Table:
        return Table(self.origin, self._names, matrix.shape[0], SparseColumns(matrix, self._libsvm), self._libsvm)


def is_sparse(source: object) -> bool:
    """Whether this is a SciPy sparse matrix or array, which it cannot be unless SciPy is loaded."""
    return (module := sys.modules.get("scipy.sparse")) is not None and bool(module.issparse(source))


def is_sparse_table(table: Table) -> bool:
    return isinstance(table.read, SparseColumns)


def default_targets(table: Table) -> list[str]:
    """The columns that the format itself marks as labels."""
    return [LABEL] if isinstance(table.read, SparseColumns) and table.read.libsvm else []


def padded(table: Table, wanted: Iterable[str]) -> Table:
    """Gives a LIBSVM file's table those wanted columns, all zeros, that lie beyond its highest index."""
    if not default_targets(table):
        return table
    held = set(table.names)
    lacking = [name for name in wanted if name not in held and re.fullmatch(r"x(0|[1-9]\d*)", name)]
    return replace(table, names=[*table.names, *lacking]) if lacking else table


def read_sparse_npz(stream: IO[bytes], origin: str) -> SparseRows | None:
    """Reads a seekable file of `scipy.sparse.save_npz`. Returns None, with the stream rewound, for another `.npz`."""
    from scipy.sparse import load_npz

    try:
        with np.load(stream, allow_pickle=False) as archive:
            is_matrix = {"format", "shape", "data"} <= set(archive.files) and archive["format"].ndim == 0
            if is_matrix:
                check_columns(int(archive["shape"][-1]), origin)
        stream.seek(0)
        if not is_matrix:
            return None
        matrix = load_npz(stream)
        if matrix.format in ("csr", "csc", "bsr"):  # SciPy's compiled loops trust the indices.
            matrix.check_format(full_check=True)
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as e:
        raise DataError(f"{origin} is truncated or damaged ({e}); save it again") from e
    return SparseRows(matrix, origin)


def is_libsvm(head: bytes) -> bool:
    """Whether a text file that starts with these bytes is in LIBSVM's format, if perhaps with some malformed lines.

    It is not if it has a header, or if its lines are equally long and every `index:value` could be a time, as `12:30`.
    """
    text = head.decode("ascii", "ignore").replace("\0", "")  # What is left is the same in every encoding.
    starts = (line.partition("#")[0].split(None, _WORDS_TO_JUDGE_BY) for line in text.splitlines())
    # A label alone is a row of zeros, which says nothing either way.
    telling = (words for words in starts if words[1:] or not all(map(_LABELS.fullmatch, words)))
    lines = [words[:_WORDS_TO_JUDGE_BY] for words in islice(telling, _LINES_TO_JUDGE_BY)]
    if not lines or not (_LABELS.fullmatch(lines[0][0]) or _is_sound(lines[0])):
        return False
    sound = [words[1:] for words in lines if _is_sound(words)]
    are_times = len({*map(len, sound)}) <= 1 and all(_CLOCK.fullmatch(pair) for pairs in sound for pair in pairs)
    return 2 * len(sound) >= len(lines) and not are_times


def _is_sound(words: list[str]) -> bool:
    """Whether a line is pairs after a label. One that starts with a word could be a table's row, so it needs two."""
    label, *pairs = words
    is_label = _LABELS.fullmatch(label) or _PAIR.fullmatch(label) or (len(pairs) > 1 and re.fullmatch(r"[\w-]+", label))
    return bool(is_label) and all(map(_PAIR.fullmatch, pairs))


def read_libsvm(blocks: Iterable[str], origin: str) -> SparseRows:
    """Reads a LIBSVM or svmlight file in one pass. Raises DataError, with its number, for a malformed line.

    Index i is always the column `xi`, so that no file shifts against another. One that counts from 1 has an empty `x0`.
    """
    from scipy.sparse import csr_array, hstack
    from sklearn.datasets import load_svmlight_file

    lines = _CountedLines(blocks)
    try:
        x, y = load_svmlight_file(lines, zero_based=True)
    except DataError:
        raise
    except (ValueError, OverflowError) as error:
        raise DataError(f"line {lines.number} of the LIBSVM file {origin} {_fault(lines.last, error)}") from error
    if x.shape[1] >= MAX_COLUMNS:
        raise DataError(f"the LIBSVM file {origin} {_beyond_the_limit(x.shape[1] - 1)}")
    return SparseRows(hstack([x, csr_array(y[:, None])], format="csr"), origin, libsvm=True)


class _CountedLines(io.RawIOBase):
    """The lines in blocks of text as a file for scikit-learn, whose errors do not say where they are."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self.number, self.last = 0, b""
        self._blocks = blocks

    def __iter__(self) -> Iterator[bytes]:
        for block in self._blocks:
            for line in block.encode().splitlines():
                self.number, self.last = self.number + 1, line
                yield line


def _fault(line: bytes, error: Exception) -> str:
    """What is wrong with a line that scikit-learn refused, and what to do."""
    label, *pairs = line.decode(errors="replace").partition("#")[0].split() or [""]
    if "," in label and _LABELS.fullmatch(label):
        return (
            f"is multi-label ({quoted([label])}), which is not read; load it with scikit-learn's load_svmlight_file, "
            "and give the matrix and labels shaped (n, labels)"
        )
    if not _LABELS.fullmatch(label):
        return f"starts with {quoted([label])}; start each line with a number as its label, such as 0 if it is unknown"
    if odd := [pair for pair in pairs if not _PAIR.fullmatch(pair)]:
        return f"has {quoted(odd[:1])}; write each feature as index:value, with a whole index from 0 and a number"
    if isinstance(error, OverflowError):
        return _beyond_the_limit(max(int(index) for pair in pairs if (index := pair.partition(":")[0]).isdigit()))
    return f"is malformed ({error}); give any qid first, and then the indices in rising order"


def _beyond_the_limit(index: int) -> str:
    return (
        f"has the index {index:,}, but the limit is {MAX_COLUMNS:,} columns with the label; "
        "number the features in use consecutively, or hash them into fewer"
    )
