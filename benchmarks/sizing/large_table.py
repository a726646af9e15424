"""100 million rows of 768 features, on one machine's GPUs."""

from benchmarks.sizing.inputs import Inputs
from benchmarks.sizing.markdown import duration, show
from benchmarks.sizing.networks import BATCH, FEATURES
from benchmarks.sizing.real_server import Cost
from benchmarks.sizing.server_tables import BARE_BATCH, job_of
from benchmarks.sizing.simulation import simulate
from lightning_kan.matrix.memory import show_bytes

_ROWS, _CONVERTED_ROWS = 100_000_000, 2_000_000
_TRAINING_ROWS = 0.85 * _ROWS
_LABEL_BYTES = 12


def show_projections(cost: Cost, inputs: Inputs, shrink: int) -> None:
    half, disk = 2 * (FEATURES + 1) * _ROWS, inputs.disk_gb_per_second * 1e9
    labels = _LABEL_BYTES * _ROWS
    rows = [
        ["Shards in float16, and in float32", f"{show_bytes(half)}, {show_bytes(2 * half)}"],
        ["`convert`, on one core", duration(inputs.convert_seconds * _ROWS / _CONVERTED_ROWS)],
        ["Labels and row numbers, and while the split is made", f"{show_bytes(labels)}, {show_bytes(3 * labels)}"],
        ["Reading the float16 shards once from the disk", duration(half / disk)],
        ["The loader's time for the validation rows", duration((_ROWS - _TRAINING_ROWS) / inputs.loader_rate)],
    ]
    show("Projected: 100 million x 768", ["Needs"], rows)

    # The published rates are from a table in memory, so the loader's time is added: it runs on the training thread.
    steps = {
        "Batch 512": (BATCH, BATCH / inputs.gpu_rate_512 + BATCH / inputs.loader_rate),
        "Batch 8,192": (8192, 8192 / inputs.gpu_rate_8192 + 8192 / inputs.loader_rate),
        "Ceiling: the bare step": (BARE_BATCH, inputs.gpu_bare_step_ms / 1e3),
    }
    rows = []
    for name, (batch, step) in steps.items():
        rate = batch * simulate(job_of(cost, step, None, inputs.sync_every, inputs.gpus), 1000 // shrink).steps
        epoch = _TRAINING_ROWS / rate
        times = (duration(inputs.epochs * seconds) for seconds in (epoch, max(epoch, half / disk)))
        rows.append([name, f"{rate / 1e6:.2f} million", f"{show_bytes(half / epoch)}/s", *times])
    columns = ["Rows a second", "Reads to keep up", f"{inputs.epochs} epochs, cached", "From the disk"]
    show(f"Projected: {inputs.gpus} GPUs", columns, rows)
