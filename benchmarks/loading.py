"""Times reading and training from shards on one core: ``python -m benchmarks.loading [--folder SCRATCH]``.

The table has 768 float32 features, and is written as Parquet and converted. At the default size it needs 14 GB of disk.
Private memory is the peak of the anonymous and shared-memory pages of a fresh process, which leaves out the page cache.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.contenders import Problem
from benchmarks.report import Row, hardware, positive, print_table
from benchmarks.whole_trainer import WholeTrainer
from lightning_kan import KANClassifier, TableDataModule
from lightning_kan._core import quiet
from lightning_kan.data import convert
from lightning_kan.runs.run import Run

FEATURES, BATCH_SIZE = 768, 512
_ROWS_IN_A_GROUP = 20_000
_STEPS, _PAIRS = 40, 15


def write_table(path: Path, rows: int) -> None:
    """Write normal features as one list column, and a label that is 1 for about 2% of the rows."""
    generator = np.random.default_rng(0)
    schema = pa.schema({"features": pa.list_(pa.float32(), FEATURES), "label": pa.int8()})
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for start in range(0, rows, _ROWS_IN_A_GROUP):
            x = generator.standard_normal((min(_ROWS_IN_A_GROUP, rows - start), FEATURES), np.float32)
            columns = [pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), (x[:, :4].sum(1) > 4.1).astype(np.int8)]
            writer.write_table(pa.table(columns, schema=schema))


def _private_bytes() -> int:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(words[1]) * 1024 for words in lines if words[0] in ("RssAnon:", "RssShmem:"))


def _watched(work: Callable[..., object], *arguments: Any) -> tuple[float, int]:
    torch.set_num_threads(1)
    samples, done = [_private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(_private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    work(*arguments)
    done.set()
    return time.perf_counter() - start, max(samples)


def _in_a_fresh_process(work: Callable[..., object], *arguments: Any) -> tuple[float, int]:
    """Return the seconds and the peak private bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, work, *arguments).result()


def _fit(shards: Path) -> None:
    """What `lightning-kan fit` does for one epoch: preprocessing, training, scoring and the run folder."""
    options = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False}
    with quiet.for_a_run():
        Run(KANClassifier(), shards.with_suffix(".run"), options, "").fit(datamodule=TableDataModule(shards, "label"))


def _rate(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    return sum(len(batch[0]) for batch in loader) / (time.perf_counter() - start)


def _median_rate(loader: Any) -> float:
    rates = []
    for epoch in range(4):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        rates.append(_rate(loader))
    return statistics.median(rates[1:])


def _training_rows(small: Path, large_shards: Path) -> Row:
    trainers = [WholeTrainer(Problem.random((FEATURES, 64, 1), BATCH_SIZE, 1), _STEPS) for _ in range(2)]
    trainers[0].table, trainers[1].table = (
        TableDataModule(large_shards, "label"),
        TableDataModule(small, "label", stream=False),
    )
    seconds = [[trainer.seconds_per_batch() for trainer in trainers] for _ in range(_PAIRS)]
    shown = (f"{BATCH_SIZE / statistics.median(column):,.0f} rows/s" for column in zip(*seconds, strict=True))
    ratio = statistics.median(memory / shards for shards, memory in seconds)
    return Row("Training from shards, against from memory", *shown, ratio, "of the rate")


def measure(folder: Path, rows: int) -> Iterable[Row]:
    small, large = folder / "small.parquet", folder / "large.parquet"
    costs: dict[str, list[tuple[float, int]]] = {"`convert`": [], "One epoch's fit": []}
    for path, count in ((small, rows // 10), (large, rows)):
        write_table(path, count)
        costs["`convert`"].append(_in_a_fresh_process(convert, path, path.with_suffix("")))
        costs["One epoch's fit"].append(_in_a_fresh_process(_fit, path.with_suffix("")))
    for what, ((seconds_before, bytes_before), (seconds, peak)) in costs.items():
        what = f"{what}, {rows:,} rows against {rows // 10:,}"
        yield Row(what, f"{seconds:.1f} s", f"{seconds_before:.1f} s", seconds / seconds_before, "x the time")
        shown = f"{peak / 1e6:,.0f} MB", f"{bytes_before / 1e6:,.0f} MB"
        yield Row(what, *shown, peak / bytes_before, "x the private memory")

    ours = _median_rate(TableDataModule(large.with_suffix(""), "label").train_dataloader())
    yield Row("The loader alone, shuffled and scaled", f"{ours:,.0f} rows/s", "", ours / 1e6, "million rows/s")
    yield _training_rows(small, large.with_suffix(""))
    if importlib.util.find_spec("litdata") is not None:
        from benchmarks.litdata_peer import loaders

        for what, loader in loaders(folder, FEATURES, BATCH_SIZE).items():
            peer = statistics.median(_rate((batch,) for batch in loader) for _ in range(3))
            yield Row(
                f"The loader, against {what}", f"{ours:,.0f} rows/s", f"{peer:,.0f} rows/s", ours / peer, "x the rate"
            )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--rows", type=positive, default=2_000_000, help="in the larger table (default: 2000000)")
    parser.add_argument("--folder", type=Path, help="where to write (default: the system's temporary folder)")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows = list(measure(Path(folder), options.rows))
    print(f"{hardware()}\n")
    print_table(rows)


if __name__ == "__main__":
    main()
