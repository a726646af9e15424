"""Leaving out the remarks of Lightning's that do not apply to a run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_NOTES = ("💡 Tip", "TPU available", "HPU available", "Seed set to")
_WARNINGS = (
    # Batches are gathered whole, which is faster than sending them from loader processes.
    r".*does not have many workers",
    r"The number of training batches .* is smaller than the logging interval",
    r"You passed in a `val_dataloader` but have no `validation_step`",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"(?s).*(instantiate_classes.* was deprecated|only one JsonargparseDeprecationWarning)",
    # A resumed model does not add its own early stopping once it is given a limit.
    r"Be aware that when using `ckpt_path`.*\[\"DefaultEarlyStopping\{[^}]*\}\"\]",
)


@contextmanager
def without_lightning_advice() -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(note in record.getMessage() for note in _NOTES)

    names = ("pytorch.utilities.rank_zero", "fabric.utilities.rank_zero", "fabric.utilities.seed")
    loggers = [logging.getLogger(f"lightning.{name}") for name in names]
    for logger in loggers:
        logger.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            for pattern in _WARNINGS:
                warnings.filterwarnings("ignore", pattern)
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_wanted)
