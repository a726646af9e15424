"""The entry point, which turns a user's mistake into one line and a non-zero exit."""

import logging
import os
import signal
import sys
import sysconfig
import traceback

from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_kan import quiet
from lightning_kan.cli.choice import choose
from lightning_kan.cli.compare import run_compare
from lightning_kan.cli.convert import run_convert
from lightning_kan.cli.export import run_export
from lightning_kan.cli.parser import UsageError
from lightning_kan.cli.plan import run_plan
from lightning_kan.cli.program import Program
from lightning_kan.cli.recommend import run_recommend
from lightning_kan.cli.solver_program import SolverProgram
from lightning_kan.data import TableDataModule
from lightning_kan.matrix import RankLostError
from lightning_kan.strategies import WorkerError

_OWN_PARSERS = {
    "compare": run_compare,
    "convert": run_convert,
    "export": run_export,
    "plan": run_plan,
    "recommend": run_recommend,
}


def main() -> None:
    log = logging.getLogger("lightning_kan")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    handler.addFilter(rank_zero_only(lambda record: True, default=False))
    try:
        with quiet.for_a_run():
            if sys.argv[1:] and sys.argv[1] in _OWN_PARSERS:
                _OWN_PARSERS[sys.argv[1]](sys.argv[2:])
            else:
                choice = choose(sys.argv[1:])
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


def _passed_through_the_users_code(error: BaseException) -> bool:
    """A fault in the user's own module or callback needs its traceback."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return any(
        not frame.f_globals.get("__name__", "").startswith("lightning_kan")
        and not frame.f_code.co_filename.startswith((*installed, "<"))
        and os.path.isabs(frame.f_code.co_filename)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
