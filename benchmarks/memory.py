"""The most memory that some work holds at once, beyond what was held before it."""

import itertools
import json
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile


def peak_extra_bytes(work: Callable[[], object]) -> int:
    """Run ``work`` twice, and return the peak of torch's allocator plus that of Python's, NumPy's and Numba's.

    The two peaks need not coincide, so their sum is an upper bound. The BLAS library's own buffers, which only plain
    PyTorch uses, are not counted.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    changes = (event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"]))
    tensors = max(itertools.accumulate(changes, initial=0))

    tracemalloc.start()
    try:
        work()
        return tensors + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
