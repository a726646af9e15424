"""`lightning-kan plan`."""

from typing import Literal

import torch

from lightning_kan.cli.choice import choose
from lightning_kan.cli.parser import UsageError, parser_of
from lightning_kan.solvers import Solver


def run_plan(arguments: list[str]) -> None:
    parser = parser_of("plan")
    parser.add_subclass_arguments(Solver, "model", fail_untyped=False, required=True)
    parser.add_argument(
        "--shape",
        type=int,
        nargs=2,
        required=True,
        help="The rows and columns: users and items, people and features, or bins and pixels.",
    )
    parser.add_argument("--entries", type=float | None, default=None, help="The stored entries, if the data is sparse.")
    parser.add_argument(
        "--dtype", type=Literal["int8", "float32", "float64"], default="float32", help="The data's type."
    )
    parser.add_argument("--devices", type=int, default=1, help="The number of ranks.")
    parser.add_argument("--accelerator", type=Literal["cpu", "gpu", "cuda"], default="cpu", help="What they run on.")
    options = parser.parse_args(choose(arguments).arguments)
    solver = parser.instantiate(options).model
    entries = None if options.entries is None else int(options.entries)
    if entries is not None and entries < 0:
        raise UsageError(f"--entries is {entries}; give 0 or more")
    rows, columns = options.shape
    plan = solver.plan(
        (rows, columns),
        entries=entries,
        dtype=getattr(torch, options.dtype),
        devices=options.devices,
        accelerator=options.accelerator,
    )
    print(f"{type(solver).__name__} on {rows:,} x {columns:,}, each of {options.devices} ranks:\n{plan}")
