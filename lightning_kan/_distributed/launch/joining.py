"""Adding a machine's workers to a fit that is running."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from lightning_kan._distributed.exchange.server import WORKER_LINKS, versions
from lightning_kan._distributed.launch.child import Start
from lightning_kan._distributed.launch.processes import Children
from lightning_kan._distributed.launch.supervisor import Plan
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.transport import rendezvous
from lightning_kan._distributed.transport.local import open_memory_file


def join(address: str, devices: int | None = None, *, wait: float = 60.0) -> list[int]:
    """Add this machine's workers to a running `kan_ps` fit, and return their ranks once it has ended.

    The fit sends its module, Trainer and data, which are unpickled here. Files that they name, such as shards, and any
    modules that they import must be on this machine too. On SIGTERM or Ctrl-C the workers hand in their steps, and the
    fit goes on without them. Raises `WorkerError` if the fit refuses this machine, or one of its workers fails.

    Args:
        address: `HOST:PORT`. That is `MASTER_ADDR:MASTER_PORT` of a fit across machines, or its strategy's `address`.
        devices: The workers to start. By default, as many as each of the fit's own machines has.
        wait: Seconds to wait for the fit to answer.
    """
    import joblib

    host, port = rendezvous.split_address(address)
    if devices is not None and (not isinstance(devices, int) or devices < 1):
        raise ValueError(f"devices must be a whole number, at least 1; got {devices!r}")
    if not wait > 0:
        raise ValueError(f"wait must be a positive number of seconds; got {wait!r}")
    with ExitStack() as stack:
        payload = stack.enter_context(open_memory_file())
        watching = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="kan_ps-join"))
        link = stack.enter_context(closing(*rendezvous.call(rendezvous.Meeting(host, port), 1, wait)))
        try:
            link.send({"ask": "joiner", "workers": devices, "versions": versions()})
            link.promise_beats()
            offer, blocks = link.receive()
        except ConnectionError as error:
            raise WorkerError(f"the fit at {address} ended, or was cut off, before it had answered") from error
        if "refusal" in offer:
            raise WorkerError(f"the fit at {address} cannot be joined: {offer['refusal']}")
        payload.write(blocks.pop().data)
        payload.flush()
        starts = [Start(rank, local_rank, late=True) for local_rank, rank in enumerate(offer["ranks"])]
        meeting = [host, port, offer["prefix"]]
        plan = Plan(os.getpid(), [*starts], WORKER_LINKS, offer["timeout"], payload.fileno(), meeting=meeting)
        threads = None if "OMP_NUM_THREADS" in os.environ else max(1, joblib.cpu_count() // len(starts))
        children = stack.enter_context(closing(Children(plan, offer["world_size"], threads)))
        children.start(offer["layout"], offer["restarts"])
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit))
        stack.callback(children.stop)
        hung_up = watching.submit(link.receive)  # A frozen worker would never notice the end of the fit.
        while children.wait_for_exit(0.1) is None and not hung_up.done():
            pass
        if children.wait_for_exit() != 0:
            children.close()
            raise WorkerError(f"a worker that joined the fit at {address} failed, froze, or was cut off from it")
    return [start.rank for start in starts]


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)
