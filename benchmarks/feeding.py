"""Times the host's part in feeding a GPU, with none present: ``python -m benchmarks.feeding [--folder SCRATCH]``.

The table has 768 features. `convert` and Arrow have every core, and read a Parquet file from the page cache. The fit
has one, and streams cached float16 shards through a real Trainer, while each graph and the decoding return at once.
"""

import argparse
import contextlib
import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.loading import FEATURES, write_table
from benchmarks.report import Row, hardware, positive, print_table
from lightning_kan import KANClassifier, TableDataModule
from lightning_kan._core import quiet
from lightning_kan.data import convert
from lightning_kan.data.shards.decoding import Decoder
from lightning_kan.models import replay
from lightning_kan.models.soap import SOAP


def _in_columns(source: Path, path: Path) -> None:
    """Write the same table with a column for each feature, and pyarrow's default options."""
    table = pq.read_table(source)
    x = np.asfortranarray(table["features"].combine_chunks().flatten().to_numpy().reshape(-1, FEATURES))
    pq.write_table(pa.table({f"x{i}": column for i, column in enumerate(x.T)} | {"label": table["label"]}), path)


def _seconds(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        work(*arguments, **options)
    return time.perf_counter() - began


def converting(source: Path, what: str, dtype: str, rounds: int) -> Row:
    times, folder = [], source.with_suffix("")
    for _ in range(1 + rounds):
        times.append((_seconds(convert, source, folder, dtype=dtype), _seconds(pq.read_table, source)))
        shutil.rmtree(folder)
    shown = (f"{statistics.median(each):.2f} s" for each in zip(*times[1:], strict=True))
    ratio = statistics.median(ours / arrow for ours, arrow in times[1:])
    return Row(f"`convert` of {what} to {dtype}, against Arrow's reading", *shown, ratio, "x the time")


def _once_for_a_shape(function: Callable[..., Any], *_: Any) -> Callable[..., Any]:
    results: dict[Any, Any] = {}

    def remembered(*arguments: Any) -> Any:
        if (shape := arguments[-1].shape) not in results:
            results[shape] = function(*arguments)
        return results[shape]

    return remembered


class _Stopwatch(L.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_epoch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())


def hosts_rate(shards: Path, batch_size: int, rounds: int) -> Row:
    """The epoch's last batch, which Lightning steps itself, is made one row."""
    table = TableDataModule(shards, "label", batch_size=batch_size, device_batches=True)
    table.bind(model := KANClassifier(graph_steps=1))
    held = table.encoded_train_rows()
    held.rows = held.rows[: (len(held) - 1) // batch_size * batch_size + 1]
    options = {"accelerator": "cpu", "strategy": "kan_ps", "devices": 1, "limit_val_batches": 0, "log_every_n_steps": 0}
    trainer = L.Trainer(**options | quiet.BARE_TRAINER, max_epochs=2 + rounds, callbacks=[stopwatch := _Stopwatch()])
    renew = SOAP.renew_bases
    with (
        patch.object(table, "encoded_train_rows", lambda: held),
        patch.object(replay, "CheckedGraph", _once_for_a_shape),
        patch.object(Decoder, "__call__", _once_for_a_shape(Decoder.__call__)),
        patch.object(SOAP, "renew_bases", lambda *given: trainer.global_step > 10 or renew(*given)),
    ):
        trainer.fit(model, table)
    rate = len(held) / statistics.median(np.diff(stopwatch.ends)[1:])
    return Row(f"The host's share of a streamed fit, batch {batch_size:,}", f"{rate:,.0f} rows/s", "", None, "")


def measure(folder: Path, rows: int, rounds: int, batch_sizes: Sequence[int]) -> Iterator[Row]:
    write_table(listed := folder / "list.parquet", rows)
    _in_columns(listed, apart := folder / "columns.parquet")
    for source, what in ((listed, "one list column"), (apart, f"{FEATURES} columns")):
        yield from (converting(source, what, dtype, rounds) for dtype in ("float32", "float16"))
    _seconds(convert, [listed] * 3, folder / "shards", dtype="float16")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with quiet.silent():
        yield from (hosts_rate(folder / "shards", size, 3 * rounds) for size in batch_sizes)
    torch.set_num_threads(threads)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--rows", type=positive, default=400_000, help="to convert; the fit has thrice as many")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--batch-sizes", type=positive, nargs="+", default=[4096, 16384])
    parser.add_argument("--folder", type=Path, help="where to write (default: the system's temporary folder)")
    options = parser.parse_args(argv)
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print_table(measure(Path(folder), options.rows, options.rounds, options.batch_sizes))


if __name__ == "__main__":
    main()
