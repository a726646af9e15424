"""Connecting the process groups of ranks that keep in step. None of them is torch's default group."""

import socket
from datetime import timedelta
from typing import Any

import torch

from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._lightning import internals
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.memory import device_identity
from lightning_kan.strategies.watch import Watch

# The watch notices a dead or frozen rank, so a collective may wait as long as the slowest rank computes.
_PATIENCE = timedelta(hours=24)


def connect(placement: Placement, watch: Watch, host: str | None, device: torch.device, timeout: float) -> Communicator:
    """Return collectives over gloo, and over NCCL if every rank has a GPU of its own.

    `host` is this machine's address towards the others. It is None on rank 0's children, and where all are local.
    """
    rank, size, limit = placement.rank, placement.world_size, timedelta(seconds=timeout)
    if rank == 0:
        watch.hear("ready")
        host = host or "127.0.0.1"
        # Left to bind by itself, the store listens on every interface whatever address it is given.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            host, port, is_master=True, timeout=limit, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        watch.tell("meet", host=host, port=port)
    else:
        watch.tell("ready")
        (meeting,) = watch.hear("meet")
        host = host or meeting["host"]
        store = torch.distributed.TCPStore(meeting["host"], meeting["port"], timeout=limit)
    try:
        groups: dict[str, Any] = {"cpu": internals.gloo_group(store, rank, size, host, limit)}
    except RuntimeError:
        watch.check(True)
        raise
    communicator = Communicator(groups, device, check=watch.check, patience=_PATIENCE)
    # NCCL refuses two ranks on one GPU, whose tensors then pass through the host.
    if device.type == "cuda" and len(set(communicator.gather_objects(device_identity(device)))) == size:
        torch.cuda.set_device(device)
        nccl = torch.distributed.ProcessGroupNCCL
        groups["cuda"] = nccl(torch.distributed.PrefixStore("nccl", store), rank, size, nccl.Options())
        watch.on_failure = groups["cuda"].abort
        communicator = Communicator(groups, device, check=watch.check, patience=_PATIENCE)
    return communicator
