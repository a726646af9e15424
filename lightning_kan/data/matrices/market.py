"""Matrix Market files, plain or compressed."""

import io
import logging
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
from fsspec.utils import infer_compression

from lightning_kan.data.errors import MAX_LINE_CHARACTERS

log = logging.getLogger(__name__)

BANNER = b"%%MatrixMarket"
_BLOCK_BYTES = 1 << 20


def is_named_as_market(name: str) -> bool:
    return (Path(name).stem if infer_compression(name) else name).lower().endswith(".mtx")


def read_market(path: Path) -> Any:
    """Return the matrix, as an array or in SciPy's COO form. Raises ValueError if it is damaged or cut short."""
    from scipy.io import mmread

    def opened() -> Any:
        return fsspec.filesystem("file").open(str(path), compression="infer")

    with opened() as file:
        try:
            unended = _check_length(file)
        except Exception as error:  # Each decompressor has exceptions of its own.
            raise ValueError(str(error)) from error
    if unended:  # SciPy 1.17 crashes on a last line that has neither a line break nor a digit at its end.
        if unended.split():
            float(unended.split()[-1])
            log.warning("%s does not end with a line break, so its last number may be cut short", path.name)
        with opened() as file:
            return mmread(io.BytesIO(file.read() + b"\n"))
    # SciPy's reader may outlive the call in a traceback, and aborts the process if its stream has been closed by then.
    return mmread(opened())


def _check_length(file: IO[bytes]) -> bytes:
    """Count the numbers against the header, and return what follows the last line break.

    Some versions of SciPy take missing entries for zeros.
    """
    banner = file.readline(MAX_LINE_CHARACTERS).lower().split()
    if len(banner) < 5 or banner[0] != BANNER.lower():
        raise ValueError("its first line is not Matrix Market's")
    while (line := file.readline(MAX_LINE_CHARACTERS)).isspace() or line.lstrip().startswith(b"%"):
        pass
    layout, field, symmetry = banner[2:5]
    sizes, width = [*map(int, line.split())], {b"pattern": 0, b"complex": 2}.get(field, 1)
    if len(sizes) != (3 if layout == b"coordinate" else 2):
        raise ValueError("its header lacks the matrix's size")
    if layout == b"coordinate":
        entries, width = sizes[2], width + 2
    elif symmetry == b"general":
        entries = sizes[0] * sizes[1]
    else:
        entries = sizes[0] * (sizes[0] + (-1 if symmetry == b"skew-symmetric" else 1)) // 2
    numbers, tail = 0, b"\n"
    while block := file.read(_BLOCK_BYTES):
        filled = np.frombuffer(tail[-1:] + block, np.uint8) > ord(" ")
        numbers += int(np.count_nonzero(filled[1:] > filled[:-1]))
        tail = (tail + block[-256:])[-256:]
    if numbers < entries * width:
        raise ValueError(f"its header promises {entries:,} entries, and it has {numbers // width:,}")
    return tail.rpartition(b"\n")[2]
