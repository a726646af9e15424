"""Dense matrices: arrays, `.npy` files and PLINK's `.bed` files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_kan._core.files import AnyPath
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cache import cached_copy
from lightning_kan.data.matrices.source import MatrixSource, Positions, assign, numpy_type

_BLOCK_BYTES = 8 << 20


class ArraySource(MatrixSource):
    def __init__(self, array: np.ndarray, origin: str) -> None:
        super().__init__(origin, array.shape, array.dtype)
        self._array = array

    def read(self, part: slice, axis: int, dtype: torch.dtype | None = None) -> Any:
        view = (self._array.T if axis else self._array)[part]
        usable = view.flags.c_contiguous and view.flags.writeable and type(view) is np.ndarray
        if usable and view.dtype == numpy_type(dtype or self.float_type):
            return view
        return super().read(part, axis, dtype)

    def fill(self, out: np.ndarray, rows: slice, columns: Positions) -> None:
        array = self._array
        if array.flags.f_contiguous and isinstance(columns, slice):
            step = max(1, _BLOCK_BYTES // array.strides[1])
            for start in range(0, out.shape[1], step):
                block = self._opened()[rows, columns][:, start : start + step]
                assign(out[:, start : start + step], block, self.origin)
            return
        step = max(1, _BLOCK_BYTES // (array.shape[1] * array.itemsize))
        for start in range(0, len(out), step):
            assign(out[start : start + step], self._opened()[rows][start : start + step, columns], self.origin)

    def _opened(self) -> np.ndarray:
        return self._array


class NpySource(ArraySource):
    def __init__(self, path: Path, origin: str) -> None:
        self._path = path
        super().__init__(self._opened(), origin)

    def _opened(self) -> np.ndarray:
        """Map the file anew for each block, so that the pages already copied do not stay in this process."""
        array: np.ndarray = np.load(self._path, mmap_mode="r", allow_pickle=False)
        return array


class BedSource(MatrixSource):
    """PLINK genotypes (people, variants) that count the `.bim` file's first allele, read by Carl Kadie's bed-reader."""

    def __init__(self, path: AnyPath, origin: str) -> None:
        try:
            from bed_reader import open_bed
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("a .bed file needs bed-reader: pip install 'lightning-kan[plink]'") from error
        self.origin = origin
        for companion in (companions := (path.with_suffix(".bim"), path.with_suffix(".fam"))):
            if not companion.is_file():
                raise DataError(f"{origin} needs {companion.name} beside it; copy that too")
        self._files = [*map(cached_copy, (path, *companions))]  # Holding them keeps any copies in the cache.
        bed, self._bim, fam = self._files
        with self._reading():
            variants = sum(1 for _ in self._bim_lines())
            self._bed = open_bed(bed, sid_count=variants, fam_location=fam, num_threads=torch.get_num_threads())
            people = self._bed.iid_count
        if (size := bed.stat().st_size) != (expected := 3 + variants * -(-people // 4)):
            raise DataError(
                f"{origin} has {size:,} bytes, but its .fam and .bim files call for {expected:,}; copy all three again"
            )
        super().__init__(origin, (people, variants), np.int8)

    def row_names(self) -> list[str]:
        with self._reading():
            return [*map(str, self._bed.iid)]

    def column_names(self) -> list[str]:
        with self._reading():
            return list(self._variants[0])

    def alleles(self) -> list[list[str]]:
        with self._reading():
            return [*map(list, self._variants[1:])]

    def fill(self, out: np.ndarray, rows: slice, columns: Positions) -> None:
        variants, step = np.arange(self.shape[1])[columns], max(1, _BLOCK_BYTES // len(out))
        for start in range(0, len(variants), step):
            with self._reading():
                block = self._bed.read((rows, variants[start : start + step]), dtype="int8", order="F")
            assign(out[:, start : start + step], block, self.origin)

    def _bim_lines(self) -> Iterator[str]:
        with self._bim.open(encoding="utf-8") as file:
            yield from filter(str.strip, file)

    @cached_property
    def _variants(self) -> tuple[list[str], list[str], list[str]]:
        """Their names and two alleles. PLINK takes tabs or spaces between cells, where bed-reader takes tabs alone."""
        names, firsts, seconds = [], [], []
        for number, line in enumerate(self._bim_lines(), 1):
            # Between tabs, a name may have a space in it.
            if len(cells := line.split("\t" if line.count("\t") == 5 else None)) < 6:
                raise ValueError(f"variant {number:,} of {self._bim.name} has {len(cells)} cells, not 6")
            names.append(cells[1])
            firsts.append(cells[4])
            seconds.append(cells[5].strip())
        return names, firsts, seconds

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise DataError(f"{self.origin} is not a whole PLINK 1 file set ({error}); export it again") from error
