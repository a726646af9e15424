"""Leaving out the remarks of Lightning's that do not apply."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

# Each of these is sound advice elsewhere, so it is hidden only while the part that it is wrong about is in use.
FEW_LOADER_WORKERS = r".*does not have many workers"
"""A table's batches are gathered whole, which is faster than sending them from loader processes."""
FEW_BATCHES = r"The number of training batches .* is smaller than the logging interval"
"""Our models log by the steps of the whole fit."""
NO_VALIDATION_STEP = r"You passed in a `val_dataloader` but have no `validation_step`"
"""A background callback needs none."""
OWN_EARLY_STOPPING = r"Be aware that when using `ckpt_path`.*\[\"DefaultEarlyStopping\{[^}]*\}\"\]"
"""A resumed model does not add its own early stopping once it is given a limit."""

_PARSER_DEPRECATIONS = r"(?s).*(instantiate_classes.* was deprecated|only one JsonargparseDeprecationWarning)"
_SRUN = r"The `srun` command is available"
_BANNERS = ("💡 Tip", "TPU available: False", "HPU available: False")
_LIGHTNINGS_LOGGERS = [
    f"lightning.{name}{part}" for name in ("pytorch", "fabric") for part in ("", ".utilities.rank_zero")
]
_silencing, _silencers, _undo_silence = threading.Lock(), list[None](), contextlib.ExitStack()

BARE_TRAINER: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
)
"""The options of a Trainer that prints and writes nothing."""


def hide_banners() -> None:
    """For good, hide the lines that ask nothing of a user. A Trainer prints most before any hook of ours can run."""
    for package in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{package}.utilities.rank_zero").addFilter(_is_no_banner)
    # Appended, so that the user's own filters come first.
    for pattern in (r"`isinstance\(treespec, LeafSpec\)` is deprecated", r"Starting from v1\.9\.0, `tensorboardX`"):
        warnings.filterwarnings("ignore", pattern, append=True)


@contextlib.contextmanager
def ignoring(*patterns: str) -> Iterator[None]:
    """Ignore these warnings. Unlike `catch_warnings` this may span hooks, since it keeps others' changes meanwhile."""
    earlier = list(warnings.filters)
    for pattern in patterns:
        warnings.filterwarnings("ignore", pattern)
    added = [entry for entry in warnings.filters if entry not in earlier]
    try:
        yield
    finally:
        warnings.filters[:] = [entry for entry in warnings.filters if entry not in added]  # type: ignore[index]


@contextlib.contextmanager
def for_a_run() -> Iterator[None]:
    """Hide the remarks on a Trainer that we build ourselves, in which nothing is the user's to mend."""
    seeds = logging.getLogger("lightning.fabric.utilities.seed")
    seeds.addFilter(_is_a_warning)
    try:
        with ignoring(
            FEW_LOADER_WORKERS, FEW_BATCHES, NO_VALIDATION_STEP, OWN_EARLY_STOPPING, _SRUN, _PARSER_DEPRECATIONS
        ):
            yield
    finally:
        seeds.removeFilter(_is_a_warning)


@contextlib.contextmanager
def silent() -> Iterator[None]:
    """Print nothing, until the last of any number of threads has left. Our own warnings become Python's."""
    with _silencing:
        if not _silencers:
            _undo_silence.enter_context(for_a_run())
            _undo_silence.enter_context(ignoring(r"GPU available but not used"))
            for name in (*_LIGHTNINGS_LOGGERS, "lightning_kan"):
                _undo_silence.callback((log := logging.getLogger(name)).setLevel, log.level)
                log.setLevel(max(log.level, logging.WARNING))
            if not (ours := logging.getLogger("lightning_kan")).hasHandlers():
                ours.addHandler(handler := _AsWarnings(logging.WARNING))
                _undo_silence.callback(ours.removeHandler, handler)
        _silencers.append(None)
    try:
        yield
    finally:
        with _silencing:
            _silencers.pop()
            if not _silencers:
                _undo_silence.close()


class _AsWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warnings.warn(record.getMessage(), stacklevel=1)


def _is_no_banner(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_BANNERS)


def _is_a_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
