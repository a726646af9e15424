"""What both behaviours of `kan_ps` tell Lightning about this process."""

from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy


class PlacedStrategy(ParallelStrategy):
    """A strategy whose launcher, `_job`, knows this process's placement."""

    strategy_name = "kan_ps"
    workers_per_device: int
    _job: Any

    @property
    def launcher(self) -> Any:
        return self._job

    @property
    def global_rank(self) -> int:
        return self._job.placement.rank

    @property
    def local_rank(self) -> int:
        return self._job.placement.local_rank

    @property
    def node_rank(self) -> int:
        return self.global_rank // self._job.placement.local_workers

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank // self.workers_per_device]

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)
