"""The large ALS and Cox problems: the planner's memory, and times in proportion to small fits on CPUs."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.sizing.inputs import Inputs
from benchmarks.sizing.markdown import duration, show
from benchmarks.sizing.solver_rates import ALSRate, CoxRate, Interactions, measure_als, measure_cox
from lightning_kan.matrix.memory import show_bytes
from lightning_kan.matrix.planner import MemoryPlan, MemoryPlanError
from lightning_kan.solvers import ALS, CoxLasso

_PEOPLE, _FEATURES = 200_000, 500_000
_MEASURED_PAIRS, _MEASURED_FEATURES, _CAUSES = 4_000_000, 1000, 100
_DEVICES = {"16 GB CPU ranks": ("cpu", "16GB"), "16 GB GPUs": ("gpu", "16GB"), "72 GB GPUs": ("gpu", "72GB")}
_MOST_DEVICES = 4096
_NO_LIMIT = 1 << 60

Planner = Callable[[int | str, int, str], MemoryPlan]


def _als_sizes(inputs: Inputs) -> dict[str, Interactions]:
    return {
        "40 million x 10,000": Interactions(40_000_000, 10_000, inputs.tall_pairs),
        "160 million x 151 million": Interactions(160_000_000, 151_000_000, inputs.square_pairs),
    }


def _plan_als(size: Interactions, storage: str, memory: int | str, devices: int, accelerator: str) -> MemoryPlan:
    solver = ALS(storage=storage, memory=memory)
    return solver.plan(size[:2], entries=size.pairs, devices=devices, accelerator=accelerator)


def _plan_cox(dtype: torch.dtype, memory: int | str, devices: int, accelerator: str) -> MemoryPlan:
    return CoxLasso(memory=memory).plan((_PEOPLE, _FEATURES), dtype=dtype, devices=devices, accelerator=accelerator)


def _fewest(planner: Planner, accelerator: str, memory: str) -> str:
    for devices in range(1, _MOST_DEVICES):
        try:
            planner(memory, devices, accelerator)
        except MemoryPlanError:
            continue
        return str(devices)
    return "none"


def show_plans(inputs: Inputs) -> None:
    planners: dict[str, Planner] = {
        f"ALS, {name}, {storage}": partial(_plan_als, size, storage)
        for name, size in _als_sizes(inputs).items()
        for storage in ("float32", "float16")
    }
    for dtype in ("int8", "float32"):
        planners[f"Cox, {_PEOPLE:,} x {_FEATURES:,}, {dtype}"] = partial(_plan_cox, getattr(torch, dtype))
    rows = [
        [
            name,
            *(_fewest(planner, *device) for device in _DEVICES.values()),
            show_bytes(planner(_NO_LIMIT, inputs.ranks, "cpu").peak),
        ]
        for name, planner in planners.items()
    ]
    show("Projected by the planner: fewest devices", [*_DEVICES, f"Peak of each of {inputs.ranks} CPU ranks"], rows)


def measure(inputs: Inputs, ranks: int, rounds: int, shrink: int) -> tuple[list[ALSRate], CoxRate]:
    als = []
    for users, items, pairs in _als_sizes(inputs).values():
        share = _MEASURED_PAIRS / shrink / pairs
        # A few items stay as they are, since their number decides how the ranks communicate.
        counts = users * share, items * share if items > users / 2 else items / shrink, pairs * share
        als.append(measure_als(Interactions(*(max(50, round(count)) for count in counts)), ranks, rounds))
    people, features, causes = (max(8, count // shrink) for count in (_PEOPLE, _MEASURED_FEATURES, _CAUSES))
    cox = measure_cox(max(100, people), features, causes, rounds)
    rows = [
        [
            f"ALS, {size.users:,} x {size.items:,}, {size.pairs:,} pairs, {ranks} rank(s)",
            f"reading {duration(reading)}, a step {duration(step)}",
        ]
        for size, _, reading, step in als
    ]
    rows.append(
        [
            f"Cox, {cox.people:,} x {cox.features:,} int8, {cox.kept} kept, {cox.steps} steps",
            f"a pass {duration(cox.one_pass)}, all but the passes {duration(cox.working_set)}",
        ]
    )
    show("Measured: small fits", ["Time"], rows)
    return als, cox


def checkpoint_bytes(size: Interactions, factors: int) -> int:
    """float32 factors and whole-number ids, and each user's list of seen items with its two ends."""
    return (size.users + size.items) * (4 * factors + 8) + 16 * size.users + 4 * size.pairs


def _als_column(size: Interactions, rate: ALSRate, inputs: Inputs) -> dict[str, str]:
    options, ranks, scale = ALS().hparams, inputs.ranks, size.pairs / rate.size.pairs
    step, reading = rate.step * scale * rate.ranks / ranks, rate.reading * scale
    row_bytes, abroad = 4 * options["factors"], (ranks - 1) / ranks
    if _plan_als(size, "float32", _NO_LIMIT, max(2, ranks), "cpu").needs.held["a small table, shared whole"]:
        # The items are gathered once for the users; then each product with them is a gather and an all-reduce.
        sides, received = 1, (1 + 3 * (options["cg_steps"] + 1)) * size.items * row_bytes * abroad
    else:
        sides, received = 2, 2 * size.pairs / ranks * (row_bytes + 8) * abroad
    checkpoint = checkpoint_bytes(size, options["factors"])
    return {
        "Reading and sorting the pairs": duration(reading),
        "A step": duration(step),
        f"Reading and {inputs.als_steps} steps": duration(reading + inputs.als_steps * step),
        "A rank receives in a step, at most": show_bytes(received),
        "That on a 10 Gbit/s link of its own": duration(8 * received / 10e9),
        "Lists of pairs, all ranks together": show_bytes(8 * sides * size.pairs),
        "A checkpoint": show_bytes(checkpoint),
        "Writing it twice, to `TMPDIR` and the run": duration(2 * checkpoint / (inputs.disk_gb_per_second * 1e9)),
    }


def show_projections(als: list[ALSRate], cox: CoxRate, inputs: Inputs) -> None:
    sizes = _als_sizes(inputs)
    columns = [_als_column(size, rate, inputs) for size, rate in zip(sizes.values(), als, strict=True)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    show(f"Projected: ALS on {inputs.ranks} CPU ranks", [*sizes], rows)

    values = _PEOPLE * _FEATURES
    one_pass = cox.one_pass * values / (cox.people * cox.features) / inputs.ranks
    working_set = cox.working_set * _PEOPLE / cox.people
    rows = [
        ["Reading the int8 features once from the disk", duration(values / (inputs.disk_gb_per_second * 1e9))],
        ["A pass over all features", duration(one_pass)],
        ["Memory bandwidth for that, all ranks together", f"{show_bytes(values / one_pass)}/s"],
        [f"Rank 0's working set over the path, with {cox.kept} features kept", duration(working_set)],
        [f"A path of {cox.steps} steps", duration(cox.steps * one_pass + working_set)],
    ]
    show(f"Projected: Cox on {inputs.ranks} CPU ranks", [f"{_PEOPLE:,} x {_FEATURES:,}"], rows)
