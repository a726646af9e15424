"""Which rank this process is, and who starts the others."""

import os
from dataclasses import dataclass, replace
from typing import Self

from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment


@dataclass(frozen=True)
class Placement:
    """This process's place in the job."""

    world_size: int = 1
    local_workers: int = 1
    rank: int = 0
    local_rank: int = 0
    starts_local_workers: bool = True
    rendezvous: tuple[str, int] | None = None
    """Where processes that were started apart find rank 0. None if rank 0 starts them all."""

    @property
    def children(self) -> range:
        """The ranks that this process starts."""
        return range(self.rank + 1, self.rank + (self.local_workers if self.starts_local_workers else 1))

    @property
    def one_machine(self) -> bool:
        return self.world_size == self.local_workers

    def of_child(self, rank: int, local_rank: int) -> Self:
        return replace(self, rank=rank, local_rank=local_rank, starts_local_workers=False)


def place(environment: ClusterEnvironment, local_workers: int, machines: int) -> Placement:
    """Place this process. Either each machine has one, which starts its workers, or each worker was started apart."""
    world_size = local_workers * machines
    if isinstance(environment, LightningEnvironment):
        by_hand = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > machines
        tasks = int(os.environ["WORLD_SIZE"]) if by_hand else machines
        local_rank, node = environment.local_rank() if by_hand else 0, environment.node_rank()
        task = int(os.environ.get("RANK", node * local_workers + local_rank if by_hand else node))
        if tasks > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise ValueError(
                "with num_nodes above 1, set MASTER_ADDR, MASTER_PORT and NODE_RANK, or use torchrun or srun"
            )
    else:
        tasks, task, local_rank = environment.world_size(), environment.global_rank(), environment.local_rank()
    if tasks not in (machines, world_size):
        raise ValueError(
            f"the launcher started {tasks} processes, but the Trainer has {machines} machines of {local_workers} "
            "workers: start one process for each machine, or one for each worker"
        )
    if tasks == 1:
        return Placement(world_size, local_workers)
    if not 0 <= task < tasks:
        raise ValueError(f"this process is number {task} of {tasks}: check NODE_RANK and num_nodes")
    rendezvous = environment.main_address, environment.main_port
    if tasks == machines:
        return Placement(world_size, local_workers, task * local_workers, 0, True, rendezvous)
    return Placement(world_size, local_workers, task, local_rank, False, rendezvous)
