"""`lightning-kan recommend`."""

from lightning_kan._core.table_files import write_tables
from lightning_kan.cli.choice import load_model
from lightning_kan.cli.parser import UsageError, checked_output, parser_of
from lightning_kan.data import InteractionsDataModule
from lightning_kan.solvers.recommenders.base import Recommender


def run_recommend(arguments: list[str]) -> None:
    parser = parser_of("recommend")
    parser.add_argument("--ckpt_path", type=str, required=True, help="A checkpoint, such as run/best.ckpt.")
    parser.add_argument("--users", type=str, nargs="+", help="The ids of some users. By default, all.")
    parser.add_argument("--similar_to", type=str, nargs="+", help="The ids of items, to write similar items instead.")
    parser.add_argument("--similar_users", type=str, nargs="+", help="The ids of users, to write similar users.")
    parser.add_argument("--exclude", type=str, nargs="+", help="Ids that nobody gets.")
    parser.add_argument("--candidates", type=str, nargs="+", help="The only ids to rank.")
    parser.add_argument("--k", type=int, default=10, help="The items for each.")
    parser.add_argument("--filter_seen", type=bool, default=True, help="Whether to leave out what a user has seen.")
    parser.add_argument("--devices", type=int, help="The GPUs to split the users among. By default, the CPU's cores.")
    parser.add_argument("--share", type=int, nargs=2, default=[0, 1], help="A rank and the ranks, to serve a share.")
    parser.add_argument(
        "--out", type=str, default="recommendations.csv", help="The CSV, Parquet or xlsx file to write."
    )
    unused = {"path", "split_column", "val_fraction", "seed", "stream"}
    parser.add_class_arguments(InteractionsDataModule, "data", skip=unused, instantiate=False)
    parser.add_argument("--data.path", type=str, help="Interactions whose users to serve. New users are folded in.")
    options = parser.parse_args(arguments)
    out = checked_output(options.out, options.ckpt_path, options.data.path)
    if options.similar_to and (options.users or options.data.path):
        raise UsageError("--similar_to asks about items, so leave --users and --data.path out")
    if options.similar_users and (options.similar_to or options.users or options.data.path):
        raise UsageError("--similar_users names its own users, so leave --similar_to, --users and --data.path out")
    model = load_model(options.ckpt_path, Recommender, "ALS or BPR")
    limits = {"exclude": options.exclude, "candidates": options.candidates}
    if options.similar_to:
        tables = model.similar_items(options.similar_to, options.k, **limits)
    elif options.similar_users:
        tables = model.similar_users(options.similar_users, options.k, **limits)
    else:
        data = options.data.path and InteractionsDataModule(**parser.instantiate(options).data)
        limits |= {
            "interactions": data,
            "filter_seen": options.filter_seen,
            "devices": options.devices,
            "share": tuple(options.share),
        }
        tables = model.recommend_in_chunks(options.users, options.k, **limits)
    print(f"Wrote {write_tables(out, tables):,} rows to {out}")
