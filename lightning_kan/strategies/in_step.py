"""What `kan_ps` is for a solver: no server, and real, blocking collectives."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.process_group import connect
from lightning_kan._distributed.transport import Link
from lightning_kan.matrix import Communicator
from lightning_kan.strategies.collectives import reduced
from lightning_kan.strategies.placed import PlacedStrategy
from lightning_kan.strategies.start_up import started
from lightning_kan.strategies.watch import Watch

T = TypeVar("T")


class InStepLauncher:
    """Run one `fit` on all ranks. If any fails, dies or freezes, all end with that cause."""

    is_interactive_compatible = True

    def __init__(self, placement: Placement, timeout: float) -> None:
        self.placement = placement
        self.communicator = Communicator()
        self._timeout = timeout
        self._link: Link | None = None

    def join(self, rank: int, link: Link) -> None:
        """Make this process, which was started by another, the rank at the end of `link`."""
        self.placement, self._link = self.placement.of_child(rank), link

    def kill(self, signum: int) -> None:
        """Lightning calls this on SIGTERM. This process then leaves `fit` by an exception, which ends the others."""

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Trainer) -> Any:
        self.communicator = Communicator(device=trainer.strategy.root_device)
        if self.placement.world_size == 1:
            return function(*arguments)
        with ExitStack() as stack:
            # A group waits for its last collective as it goes, so it goes after the processes and links do.
            stack.callback(lambda: self.communicator.close())
            if self._link is None:
                own, to_ranks, children = stack.enter_context(
                    started(self.placement, trainer, arguments, self._timeout)
                )
                links = dict(enumerate(to_ranks[1:], 1)) or {0: own}
            else:
                links, children = {0: self._link}, None
            with self._watching(links) as watch:
                host = next((link.host for link in links.values() if link.host), None)
                self.communicator = connect(self.placement, watch, host, trainer.strategy.root_device, self._timeout)
                result = function(*arguments)
            if children is not None:
                children.wait_for_exit()
            return result

    @contextmanager
    def _watching(self, links: dict[int, Link]) -> Iterator[Watch]:
        watch = Watch(links, self._timeout)
        try:
            yield watch
            _flush()
            watch.tell("leave")
            watch.hear("leave")
        except BaseException as error:
            _flush()
            reason = str(error) if isinstance(error, WorkerError) else None
            watch.tell("fail", reason=reason, traceback=traceback.format_exc())
            raise
        finally:
            watch.close()


class InStepStrategy(PlacedStrategy):
    """Takes the place of `outer` for the length of one fit, with its devices, plug-ins and ranks."""

    _job: InStepLauncher

    def __init__(self, outer: Any, placement: Placement, timeout: float) -> None:
        super().__init__(
            outer.accelerator,
            outer.parallel_devices,
            outer.cluster_environment,
            outer.checkpoint_io,
            outer.precision_plugin,
        )
        self.connect(outer.lightning_module)
        self.num_nodes = outer.num_nodes
        self.workers_per_device = outer.workers_per_device
        self._job = InStepLauncher(placement, timeout)

    @property
    def communicator(self) -> Communicator:
        return self._job.communicator

    @property
    def world_size(self) -> int:
        return self._job.placement.world_size

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Map a local file, so that each rank holds only the part that it takes."""
        if "://" in str(checkpoint_path) or weights_only is False:
            return super().load_checkpoint(checkpoint_path, weights_only)
        return read_checkpoint(checkpoint_path)

    def barrier(self, name: str | None = None) -> None:
        self.communicator.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        shared: Any = self.communicator.gather_objects(obj if self.global_rank == src else None)[src]
        return obj if self.global_rank == src else shared

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        return self.communicator.all_gather(tensor.detach()[None], [1] * self.world_size)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        return reduced(self.all_gather(tensor), reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.communicator.reduce_numbers([bool(decision)], "min" if all else "max")[0])


def _flush() -> None:
    # Rank 0 may end this process as soon as it hears.
    sys.stdout.flush()
    sys.stderr.flush()
