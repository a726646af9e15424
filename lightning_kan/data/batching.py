"""Decides how one fit's batches are made: their size, their order, and the device that gathers them."""

import logging
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_kan.data.batches import (
    Batch,
    BatchNumbers,
    NumberedBatches,
    ShuffledBatches,
    StratifiedBatches,
    TableRows,
    collate,
)
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.on_device import DeviceTable
from lightning_kan.data.shards.encoding import EncodedShards

log = logging.getLogger(__name__)

USUAL_SIZE = 512
_FEWEST_STEPS_TO_AN_EPOCH, _MOST_VALUES = 256, 1 << 24


def size_for(rows: int, width: int, workers: int, most: int) -> int:
    """Returns the batch size for a device: the largest power of two that leaves each worker 256 steps an epoch."""
    fitting = min(rows // (workers * _FEWEST_STEPS_TO_AN_EPOCH), _MOST_VALUES // width, most)
    return max(USUAL_SIZE, 1 << fitting.bit_length() >> 1)


def loader_of(trainer: Trainer | None, dataset: Dataset[Any], **options: Any) -> DataLoader[Batch]:
    rows = dataset.rows if isinstance(dataset, NumberedBatches) else dataset
    is_there = isinstance(rows, TableRows) and isinstance(rows.x, DeviceTable)
    on_gpu = trainer is not None and trainer.strategy.root_device.type == "cuda"
    return DataLoader(dataset, collate_fn=collate, pin_memory=on_gpu and not is_there, **options)


class Batching:
    """The loaders of one stage. With a `device`, that makes the batches.

    Attributes:
        stratified: The batch size that was given and the one in use, if the order is `StratifiedBatches`'. A checkpoint
            holds it, since its place in an epoch means the same rows only in the same order.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.stratified: list[int] | None = None
        self._device = device
        self._is_resumed = False
        self._tables: list[DeviceTable] = []

    def close(self) -> None:
        """Ends the stage, after which loaders are the host's."""
        self._device, self._tables, self._is_resumed = None, [], self.stratified is not None

    def resume(self, stratified: list[int] | None) -> None:
        self.stratified, self._is_resumed = stratified, True

    def training(
        self, trainer: Trainer | None, rows: TableRows, size: int, most: int, width: int, seed: int
    ) -> DataLoader[Batch]:
        if not self._is_resumed or (self.stratified is not None and self.stratified[0] != size):
            self._choose(trainer, rows, size, most, width)
        batches: NumberedBatches
        if self.stratified is not None and not isinstance(rows.x, EncodedSparse):
            batches = StratifiedBatches(self._on_device(rows), self.stratified[1], seed)
        elif isinstance(rows.x, EncodedShards):
            batches = ShuffledBatches(rows, size, seed)
        else:
            return loader_of(trainer, rows, batch_size=size, shuffle=True)
        in_step = trainer is not None and torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = (trainer.world_size, trainer.global_rank) if trainer is not None and in_step else (1, 0)
        return loader_of(trainer, batches, batch_size=None, sampler=BatchNumbers(batches, *ranks))

    def validation(self, trainer: Trainer | None, rows: TableRows, size: int) -> DataLoader[Batch]:
        if self.stratified is None or self._device is None:
            return loader_of(trainer, rows, batch_size=size)
        return loader_of(trainer, self._on_device(rows), batch_size=self.stratified[1])

    def _choose(self, trainer: Trainer | None, rows: TableRows, size: int, most: int, width: int) -> None:
        earlier, self.stratified = self.stratified, None
        if self._device is not None and not isinstance(rows.x, EncodedSparse):
            workers = 1 if trainer is None else trainer.world_size
            self.stratified = [size, size_for(len(rows), width, workers, most) if size == USUAL_SIZE else size]
            if self.stratified not in (earlier, [size, size]):
                log.info(
                    "Batches have %d rows, to keep the device busy; max_batch_size limits that.", self.stratified[1]
                )
        elif isinstance(rows.x, EncodedShards) and trainer is not None and trainer.num_nodes > 1:
            self.stratified = [size, size]  # In the other order, each machine would read most of the table.

    def _on_device(self, rows: TableRows) -> TableRows:
        if self._device is None or not isinstance(rows.x, Tensor | EncodedShards):
            return rows
        if (table := next((each for each in self._tables if each.x is rows.x), None)) is None:
            self._tables.append(table := DeviceTable(rows.x, self._device))
        return TableRows(table, rows.y, rows.rows, rows.weights, rows.folded, rows.folds)
