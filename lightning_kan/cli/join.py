"""`lightning-kan join`."""

from lightning_kan.cli.parser import Parser, parser_of
from lightning_kan.strategies import join


def join_parser() -> Parser:
    parser = parser_of("join")
    parser.add_argument("address", type=str, help="HOST:PORT: the fit's MASTER_ADDR and MASTER_PORT, or its address.")
    parser.add_argument("--devices", type=int | None, help="The workers to start. By default, as on its own machines.")
    parser.add_argument("--wait", type=float, default=60.0, help="Seconds to wait for the fit to answer.")
    return parser


def run_join(arguments: list[str]) -> None:
    options = join_parser().parse_args(arguments)
    ranks = join(options.address, options.devices, wait=options.wait)
    print(f"The fit has ended. This machine's ranks: {', '.join(map(str, ranks))}")
