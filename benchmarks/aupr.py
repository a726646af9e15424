"""Times exact AUPR beside scikit-learn's, and counts its extra memory: ``python -m benchmarks.aupr``."""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.report import Row, hardware, positive, print_table
from lightning_kan.metrics import average_precision

_ROUNDS = 3


def compare(rows: int, share: float, dtype: str) -> Iterator[Row]:
    generator = np.random.default_rng(0)
    labels = (generator.random(rows) < share).astype(np.float32)
    scores = (generator.standard_normal(rows) + labels).astype(dtype)
    seconds = []
    for _ in range(_ROUNDS):
        start, ours = time.perf_counter(), average_precision(scores, labels)
        middle, peer = time.perf_counter(), average_precision_score(labels, scores)
        seconds.append((middle - start, time.perf_counter() - middle))
        if abs(ours - peer) > 1e-9:
            raise AssertionError(f"the AUPR is {ours}, but scikit-learn's is {peer}")
    what = f"{rows:,} {dtype} scores, {share:.0%} positive"
    shown = (f"{statistics.median(column):.2f} s" for column in zip(*seconds, strict=True))
    yield Row(what, *shown, statistics.median(peer / ours for ours, peer in seconds), "x as fast")
    tracemalloc.start()
    average_precision(scores, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Row(what, f"{peak / 1e6:.0f} MB", "", peak / rows, "extra bytes a row")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.aupr", description=__doc__)
    parser.add_argument("--rows", type=positive, default=10_000_000)
    rows = parser.parse_args(argv).rows
    print(f"{hardware()} Medians of {_ROUNDS} rounds.\n")
    print_table([*compare(rows, 0.02, "float32"), *compare(rows, 0.5, "float64")])


if __name__ == "__main__":
    main()
