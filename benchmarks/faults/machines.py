"""Two network namespaces with one link between them and none to anywhere else. Making them needs root."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

HOSTS = "10.0.0.1", "10.0.0.2"
PORT = 29500

_ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 180


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"it hung, waiting for {what}")
        time.sleep(0.01)


def _namespace(pid: int) -> str | None:
    with contextlib.suppress(OSError):  # It has ended.
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


class Machines:
    def __init__(self) -> None:
        self._holders = [subprocess.Popen(["unshare", "--net", "sleep", "infinity"]) for _ in HOSTS]
        for holder in self._holders:
            wait_for(lambda pid=holder.pid: _namespace(pid) != _namespace(os.getpid()), "a namespace")
            if holder.poll() is not None:
                raise PermissionError("making a network namespace needs root")
        self._ip(0, f"link add wire type veth peer name wire netns {self._holders[1].pid}")
        for machine, host in enumerate(HOSTS):
            for command in (f"address add {host}/24 dev wire", "link set lo up", "link set wire up"):
                self._ip(machine, command)

    def start(self, machine: int, arguments: list[object], log: Path, **variables: str) -> subprocess.Popen[bytes]:
        variables = os.environ | {"OMP_NUM_THREADS": "1", "LIGHTNING_KAN_SECRET": "made up"} | variables
        with log.open("a") as output:
            command = [*self._entering(machine), sys.executable, "-m", *map(str, arguments)]
            return subprocess.Popen(command, cwd=_ROOT, env=variables, stdout=output, stderr=subprocess.STDOUT)

    def set_link(self, *, up: bool) -> None:
        self._ip(1, f"link set wire {'up' if up else 'down'}")

    def processes(self, machines: tuple[int, ...] = (0, 1)) -> Iterator[psutil.Process]:
        """Yield whatever still runs on them."""
        holders = [self._holders[machine].pid for machine in machines]
        namespaces = {*map(_namespace, holders)} - {None, _namespace(os.getpid())}
        return (
            each for each in psutil.process_iter() if each.pid not in holders and _namespace(each.pid) in namespaces
        )

    def close(self) -> None:
        for process in [*self.processes(), *self._holders]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for holder in self._holders:
            holder.wait()

    def _entering(self, machine: int) -> list[str]:
        return ["nsenter", f"--net=/proc/{self._holders[machine].pid}/ns/net"]

    def _ip(self, machine: int, command: str) -> None:
        subprocess.run([*self._entering(machine), "ip", *command.split()], check=True)
