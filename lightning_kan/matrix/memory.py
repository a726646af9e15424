"""Measures the free memory of a host or a GPU."""

import contextlib
import ctypes
import os
import socket
import sys
from pathlib import Path

import torch

# The limit, the use, and the line of memory.stat that can be given back: for cgroup v2, then v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)


def device_identity(device: torch.device) -> tuple[str, str]:
    """Return what ranks have in common if they draw on the same memory."""
    return socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "host"


def shared_bytes(device: torch.device) -> int:
    """Return what is free on a device for whichever process asks first."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil

    return min([psutil.virtual_memory().available, *container_room()])


def own_share(device: torch.device, shared: float) -> int:
    """Return what this process can allocate, given its share of `shared_bytes`: its own cache and limits count."""
    if device.type == "cuda":
        used, total = torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[1]
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total - used
        return int(max(0, min(shared + torch.cuda.memory_reserved(device) - used, allowed)))
    if sys.platform == "linux":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            import psutil

            shared = min(shared, limit - psutil.Process().memory_info().vms)
    return int(max(0, shared))


def return_freed_memory() -> None:
    """Give freed heap back to the system. glibc seldom reuses torch's aligned blocks, so it creeps past a budget."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def container_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Return the room under the limit of this process's control group, and of each one above it that has a limit.

    psutil reports the whole machine, even within a container.
    """
    rooms, lines = [], membership.read_text().splitlines() if membership.exists() else []
    for controller, limit_file, usage_file, reclaimable in _CGROUP_FILES:
        names = [line.split(":", 2)[2] for line in lines if controller in line.split(":")[1].split(",")]
        own = Path(os.path.normpath(names[0] if names else "/").lstrip("/"))
        for folder in (root / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max" for no limit.
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(max(0, limit - usage + sum(int(stat.get(name, 0)) for name in reclaimable)))
    return rooms
