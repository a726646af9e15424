"""`lightning-kan convert`, which needs no Trainer."""

import signal
import sys
from typing import Literal

from lightning_kan.cli.parser import parser_of
from lightning_kan.data import CsvOptions, convert


def run_convert(arguments: list[str]) -> None:
    parser = parser_of("convert")
    parser.add_argument("source", type=str, help="A file, a folder of Parquet files, or a glob, as a path or a URL.")
    parser.add_argument("destination", type=str, help="A folder, or its URL, that is empty or does not exist yet.")
    parser.add_argument(
        "--dtype", type=Literal["float32", "float16"], default="float32", help="How numbers are stored."
    )
    parser.add_function_arguments(convert, skip={"source", "destination", "dtype"}, as_group=False)
    options = parser.parse_args(arguments).as_dict()
    options.pop("config", None)
    options["csv"] = CsvOptions(**options["csv"] or {})
    # As an exception, it removes what has been written.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        rows = convert(**options)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(f"Wrote {rows:,} rows to {options['destination']}")
