"""Telling a file's format by its first bytes, so that one which we do not read is refused by its name."""

import re
from typing import Literal

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.files import File

Format = Literal["Parquet", "Arrow", "ORC", "NumPy", "Excel", "text"]

_READ: dict[Format, bytes] = {
    "Parquet": rb"PAR1",
    "Arrow": rb"ARROW1|FEA1\0|\xff\xff\xff\xff",
    "ORC": rb"ORC(?![ -~]{8})",
    "NumPy": rb"\x93NUMPY",
}
_PROMISED = {
    **dict.fromkeys((".parquet", ".pq"), "a Parquet file"),
    **dict.fromkeys((".arrow", ".feather"), "an Arrow file"),
    **dict.fromkeys((".npy", ".npz"), "a NumPy file"),
    ".orc": "an ORC file",
    ".xlsx": "an Excel workbook",
}
_EXPORT = "export it as Parquet or CSV"
_NOT_READ = {
    rb"\xd0\xcf\x11\xe0": ("an old or encrypted Excel workbook", "save it as xlsx with no password"),
    rb"SQLite format 3": ("an SQLite database", _EXPORT),
    rb"(?s).{8}DUCK\D": ("a DuckDB database", _EXPORT),
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB file", _EXPORT),
    rb"\x89HDF": ("an HDF5 file", _EXPORT),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", _EXPORT),
    rb"Obj\x01": ("an Avro file", _EXPORT),
    rb"\x80[\x02-\x05]": ("a Python pickle, which is not safe to load", _EXPORT),
    rb"RD[XA]\d\n|X\n\0": ("an R data file", _EXPORT),
    rb"\$FL[23]": ("an SPSS file", _EXPORT),
    rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\0": ("a Stata file", _EXPORT),
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": ("a SAS file", _EXPORT),
    rb"%PDF-": ("a PDF document", _EXPORT),
    rb"(?s).{257}ustar[\0 ]": ("a tar archive", "unpack it"),
    rb"7z\xbc\xaf": ("a 7-Zip archive", "unpack it"),
    rb"Rar!\x1a": ("a RAR archive", "unpack it"),
    rb"\x04\x22\x4d\x18": ("an LZ4 file", "unpack it"),
}
_TEXT_NOT_READ = {
    r"(?i)(\s*+%.*+)*+\s*@relation\b": ("an ARFF file", _EXPORT),
    r"%%MatrixMarket": ("a Matrix Market file", "give it to a solver that takes a matrix"),
    r"(?i)\s*<(\?xml|!doctype|html|table)\b": ("an XML or HTML document", _EXPORT),
    r"\s*\[\s*([\[{]|[\r\n]|\]\s*\Z)": ("a JSON array", "write it as JSON Lines, with one record on each line"),
    r"version https://git-lfs": ("a Git LFS pointer", "fetch the file with `git lfs pull`"),
}
_ZIPPED_NOT_READ = {
    "content.xml": "an OpenDocument file",
    "workbook.bin": "a binary Excel workbook",
    "data.pkl": "a PyTorch file",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")


def format_of(file: File) -> Format:
    """Raises DataError for a format that is not read, or that is not the one which the file's name promises."""
    if file.head.startswith(b"PK\x03\x04") and not file.compression:
        return _format_of_zip(file)
    if found := next((name for name, start in _READ.items() if re.match(start, file.head)), None):
        return found
    for start, (name, advice) in _NOT_READ.items():
        if re.match(start, file.head):
            raise DataError(f"{file.origin} is {name}; {advice}")
    if file.head and (kind := _PROMISED.get(file.path.suffix.lower())):
        raise DataError(
            f"{file.origin} is not {kind}, as it starts with {file.head[:12]!r}; export it again or rename it"
        )
    return "text"


def check_text(start: str, file: File) -> None:
    """Raise DataError if a file whose text begins like this is binary, or is in a format that is not read."""
    if len(_CONTROL_CHARACTER.findall(start[:4096])) > len(start[:4096]) / 20:
        raise DataError(
            f"{file.origin} is a binary file that starts with {file.head[:8]!r}; give a CSV or Parquet file"
        )
    for pattern, (name, advice) in _TEXT_NOT_READ.items():
        if re.match(pattern, start):
            raise DataError(f"{file.origin} is {name}; {advice}")


def _format_of_zip(file: File) -> Format:
    if "xl/workbook.xml" in file.members:
        return "Excel"
    if file.members and all(name.endswith(".npy") for name in file.members):
        return "NumPy"
    for name in file.members:
        if kind := _ZIPPED_NOT_READ.get(name.rpartition("/")[2]):
            raise DataError(f"{file.origin} is {kind}; {_EXPORT}")
    raise DataError(
        f"{file.origin} is a zip archive of {quoted(file.members) or 'no data files'}; "
        f"unpack it, or name one as 'zip://NAME::{file.path}'"
    )
