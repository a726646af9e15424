"""What the benchmarks print, and the checking of their flags."""

import argparse
import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from lightning_kan.kan.cpu.simd import LANES


@dataclass(frozen=True)
class Row:
    """One comparison. It has no ratio where one side did not finish."""

    what: str
    ours: str
    peer: str
    ratio: float | None
    meaning: str

    def markdown(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f} {self.meaning}"
        return f"| {self.what} | {self.ours} | {self.peer} | {ratio} |"


def print_table(rows: Iterable[Row]) -> None:
    print("| Measure | Ours | Peer | Ratio |\n|---|--:|--:|---|")
    for row in rows:
        print(row.markdown(), flush=True)


def hardware() -> str:
    """Describe the processor and the libraries in a line."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor() or platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "lightning"))
    return (
        f"{processor}, {os.cpu_count()} logical cores, {LANES * 32}-bit vectors; "
        f"{platform.system()}, Python {platform.python_version()}, {libraries}."
    )


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
