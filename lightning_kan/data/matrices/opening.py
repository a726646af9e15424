"""Chooses the reader of a matrix."""

import zipfile
import zlib
from collections.abc import Mapping
from tokenize import TokenError
from typing import Any

import numpy as np
import torch

from lightning_kan._core.files import AnyPath, as_path, is_path
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.data.errors import DataError
from lightning_kan.data.io import names_files, open_source
from lightning_kan.data.io.arrays import as_array
from lightning_kan.data.io.cache import cached_copy, read_bytes
from lightning_kan.data.io.table import CsvOptions, Hints, names_among
from lightning_kan.data.matrices.dense import ArraySource, BedSource, NpySource
from lightning_kan.data.matrices.indicators import Levels
from lightning_kan.data.matrices.market import BANNER, is_named_as_market, read_market
from lightning_kan.data.matrices.shared import SharedSource, is_dist_matrix
from lightning_kan.data.matrices.source import MatrixSource
from lightning_kan.data.matrices.sparse import NpzSource, SparseSource
from lightning_kan.data.matrices.tabular import COPIES, TableSource


def open_matrix(
    given: Any,
    csv: CsvOptions | None = None,
    aside: Mapping[str, Any] | None = None,
    only: list[str] | None = None,
    levels: Levels | None = None,
) -> MatrixSource:
    """Open an array, a tensor, a SciPy sparse matrix, a `.npy`, `.npz`, `.mtx` or `.bed` file, or any table.

    `aside`, `only` and `levels` are those of `TableSource`. Raises DataError for what cannot be read.
    """
    aside = {option: wanted for option, wanted in as_builtins(aside or {}).items() if not _is_nothing(wanted)}
    source = open_array(given)
    if source is not None and aside.keys() <= {COPIES}:
        return source
    if isinstance(source, SparseSource | BedSource | SharedSource):
        raise DataError(f"{next(iter(aside))} names columns of a table, which {source.origin} is not; leave it out")
    hints = Hints(names_among([only, *aside.values()]))
    return TableSource(open_source(given, csv, hints), aside, only, levels)


def open_array(given: Any) -> MatrixSource | None:
    """Open whatever is a matrix by its form. Return None for a table."""
    if is_path(given):
        path = as_path(given)
        try:
            return _open_file(path, repr(str(path))) if path.is_file() else None
        except DataError:
            raise
        except (ValueError, EOFError, KeyError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"'{path}' is truncated, damaged or no plain matrix ({error}); save it again") from error
    if names_files(given):
        return None
    if is_dist_matrix(given):
        return SharedSource(given) if given.communicator.size > 1 else open_array(given.local)
    if isinstance(given, torch.Tensor) and given.layout != torch.strided:
        from scipy.sparse import coo_array

        entries = given.detach().cpu().to_sparse_coo().coalesce()
        given = coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), shape=tuple(entries.shape))
    if hasattr(given, "tocsr"):
        return SparseSource(given, "the sparse matrix")
    if isinstance(given, np.ndarray | torch.Tensor | list | tuple) and (array := as_array(given)).dtype.names is None:
        return ArraySource(array, "the array")
    return None


def _open_file(named: AnyPath, origin: str) -> MatrixSource | None:
    head, suffix = read_bytes(named, len(BANNER)), named.suffix.lower()
    if suffix == ".bed":
        return BedSource(named, origin)
    if head == BANNER or is_named_as_market(named.name):
        matrix = read_market(cached_copy(named))
        return ArraySource(matrix, origin) if isinstance(matrix, np.ndarray) else SparseSource(matrix, origin)
    if head.startswith(b"\x93NUMPY"):
        path = cached_copy(named)
        return None if np.load(path, mmap_mode="r", allow_pickle=False).dtype.names else NpySource(path, origin)
    if not (head.startswith(b"PK") and suffix == ".npz"):
        return None
    path = cached_copy(named)
    with np.load(path, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive.files):
            from scipy.sparse import load_npz

            compressed = archive["format"].item() in ("csr", "csc", b"csr", b"csc")
            return NpzSource(path, origin) if compressed else SparseSource(load_npz(path), origin)
        array = archive[archive.files[0]] if len(archive.files) == 1 else None
    return ArraySource(array, origin) if array is not None and array.ndim == 2 else None


def _is_nothing(wanted: Any) -> bool:
    return wanted is None or (isinstance(wanted, list | tuple) and not wanted)
