"""The time and peak memory of reading and encoding a CSV, and optionally those of another checkout beside them."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.report import hardware

_READ = r"""
import json, re, sys, time
from lightning_kan import TableDataModule
peak = lambda: int(re.search(r"VmHWM:\D*(\d+)", open("/proc/self/status").read())[1]) / 1024
before, began = peak(), time.process_time()
TableDataModule(sys.argv[1], "label", stream=False).train_dataloader()
print(json.dumps([time.process_time() - began, peak() - before]))
"""


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(size=rows).round(4) for i in range(8)}
    columns["count"] = random.integers(1000, size=rows)
    columns["city"] = random.choice(["Oslo", "Zürich", "Lima, Peru", "New York"], rows)
    columns["channel"] = random.choice(["web", "phone", "shop"], rows)
    csv.write_csv(pa.table(columns | {"label": (random.random(rows) < 0.02) * 1}), path)


def measure(checkout: Path, table: Path) -> list[float]:
    """Return the CPU seconds, and the growth of the peak memory in MB, in a new process."""
    command, variables = [sys.executable, "-c", _READ, str(table)], os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.run(command, cwd=checkout, env=variables, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[750_000, 3_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, help="The folder of another checkout.")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1]} | ({"other": options.against.resolve()} if options.against else {})
    print(f"{hardware()}\n\n| Rows | Checkout | Seconds | Peak MB |\n|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in options.rows:
            write_table(table := Path(folder, "table.csv"), rows)
            rounds = [[measure(checkout, table) for checkout in checkouts.values()] for _ in range(options.rounds)]
            for name, results in zip(checkouts, zip(*rounds, strict=True), strict=True):
                seconds, memory = map(statistics.median, zip(*results, strict=True))
                print(f"| {rows:,} | {name} | {seconds:.1f} | {memory:,.0f} |")


if __name__ == "__main__":
    main()
