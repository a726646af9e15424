"""Taking turns with the global random generators, which all threads share.

Background scoring may fetch rows that draw on them, just as a worker seeds them to draw the job's common order.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A fetch that is stuck draws nothing, and must not stop the training.
_SECONDS_FOR_A_FETCH = 30.0

_changed = threading.Condition()
_fetching: set[int] = set()


@contextmanager
def fetching() -> Iterator[None]:
    with _changed:
        _fetching.add(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _fetching.discard(threading.get_ident())
            _changed.notify_all()


@contextmanager
def undisturbed() -> Iterator[None]:
    """Within this context no thread is `fetching`."""
    with _changed:
        _changed.wait_for(lambda: not _fetching, _SECONDS_FOR_A_FETCH)
        yield
