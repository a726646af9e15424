"""Measure the server and small solver fits, and print the tables of docs/sizing.md."""

import argparse
from collections.abc import Sequence

import torch

from benchmarks.report import hardware, positive
from benchmarks.sizing import inputs, large_table, networks, server_tables, solver_tables
from benchmarks.sizing.markdown import show
from benchmarks.solvers.timing import quietly


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizing", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3, help="how long to measure for (default: 3)")
    parser.add_argument(
        "--shrink", type=positive, default=1, help="divide what is measured by this: a quick run, of no use for sizing"
    )
    parser.add_argument("--measured-ranks", type=positive, default=2, help="of the small ALS fits (default: 2)")
    inputs.add_flags(parser)
    options = parser.parse_args(argv)
    given, rounds, shrink = inputs.from_flags(options), options.rounds, options.shrink
    print(f"{hardware()} {rounds} round(s){f', shrunk {shrink} times' if shrink > 1 else ''}.")
    show("Input", ["Value", "Meaning", "Source"], inputs.listed(given))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with quietly():
            sized = networks.measure(rounds, shrink)
            costs = server_tables.measure_costs(sized, rounds)
            server_tables.show_check(sized[0], costs, given, rounds, shrink)
            rates = solver_tables.measure(given, options.measured_ranks, rounds, shrink)
    finally:
        torch.set_num_threads(threads)
    large_table.show_projections(costs[sized[0], "running"], given, shrink)
    server_tables.show_saturation(sized, costs, given, shrink)
    solver_tables.show_plans(given)
    solver_tables.show_projections(*rates, given)


if __name__ == "__main__":
    main()
