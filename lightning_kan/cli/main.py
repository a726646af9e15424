"""The program's `main`, which turns a user's mistake into one line and a non-zero exit."""

import logging
import os
import signal
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jsonargparse import set_parsing_settings
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_kan import __version__
from lightning_kan._core import quiet
from lightning_kan.cli.choice import choose
from lightning_kan.cli.compare import run_compare
from lightning_kan.cli.convert import run_convert
from lightning_kan.cli.export import run_export
from lightning_kan.cli.join import run_join
from lightning_kan.cli.parser import UsageError
from lightning_kan.cli.plan import run_plan
from lightning_kan.cli.program import Program, SolverProgram
from lightning_kan.cli.recommend import run_recommend
from lightning_kan.cli.usage import short_answer
from lightning_kan.data import TableDataModule
from lightning_kan.matrix import RankLostError
from lightning_kan.strategies import WorkerError

_OWN_PARSERS = {
    "compare": run_compare,
    "convert": run_convert,
    "export": run_export,
    "join": run_join,
    "plan": run_plan,
    "recommend": run_recommend,
}


def main() -> None:
    arguments, log = sys.argv[1:], logging.getLogger("lightning_kan")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    handler.addFilter(rank_zero_only(lambda record: True, default=False))
    set_parsing_settings(config_read_mode_fsspec_enabled=True)
    try:
        with quiet.for_a_run(), _warnings_as_lines():
            if (answer := short_answer(arguments, __version__)) is not None:
                print(answer)
            elif arguments[0] in _OWN_PARSERS:
                _OWN_PARSERS[arguments[0]](arguments[1:])
            else:
                choice = choose(arguments)
                (Program if issubclass(choice.data_class, TableDataModule) else SolverProgram)(choice)
    except SIGTERMException:
        sys.exit(128 + signal.SIGTERM)
    except (WorkerError, RankLostError) as error:
        sys.exit(f"lightning-kan: error: {error}")
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError, MisconfigurationException) as error:
        if _passed_through_the_users_code(error):
            raise
        message = error.strerror if isinstance(error, OSError) and error.strerror and not error.filename else error
        print("lightning-kan: error:", *str(message).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        log.removeHandler(handler)


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Where in an installed package a warning arose is of no use to the program's user."""
    usual = warnings.formatwarning

    def formatted(message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
        if _is_the_users(filename):
            return usual(message, category, filename, lineno, line)
        return f"lightning-kan: warning: {message}\n"

    warnings.formatwarning = formatted
    try:
        yield
    finally:
        warnings.formatwarning = usual


def _is_the_users(filename: str) -> bool:
    installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return os.path.isabs(filename) and not filename.startswith((*installed, f"{Path(__file__).parents[1]}{os.sep}"))


def _passed_through_the_users_code(error: BaseException) -> bool:
    """A fault in the user's own module or callback needs its traceback."""
    return any(_is_the_users(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))
