"""The solvers against their peers on the same threads, and on two one-thread ranks against one."""

import argparse
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.report import hardware, positive, print_table
from benchmarks.solvers import huge, ranks, recommenders, statistical, supervised
from benchmarks.solvers.timing import Setting, quietly

BENCHMARKS = {
    "nmf": statistical.nmf,
    "mds": statistical.mds,
    "cox": statistical.cox,
    "lymphoma": statistical.lymphoma,
    "pet": statistical.pet,
    "falkon": supervised.falkon,
    "trees": supervised.trees,
    "raw-trees": supervised.raw_trees,
    "centres": ranks.centres,
    "serving": recommenders.serving,
    "als": recommenders.als,
    "bpr": recommenders.bpr,
    "huge": huge.huge,
    "large": ranks.large,
    **{f"ranks-{name}": ranks.comparison(name) for name in ranks.PROBLEMS},
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument(
        "--data", type=Path, help="A folder with tables/ and matrices/. Without it those rows are left out."
    )
    parser.add_argument("--rounds", type=positive, default=3, help="Each figure is the median of so many.")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--shrink", type=positive, default=1, help="Divides the sizes, for a trial run.")
    options = parser.parse_args(arguments)
    setting = Setting(options.data, options.rounds, options.threads, options.shrink)
    print(f"{hardware()} Threads: {setting.threads}.\n")
    torch.set_num_threads(setting.threads)
    with quietly(), threadpool_limits(setting.threads):
        print_table(row for name in options.only for row in BENCHMARKS[name](setting))


if __name__ == "__main__":
    main()
