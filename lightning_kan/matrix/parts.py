"""A tensor of which each rank holds a part, and how it is put together: on rank 0, or straight into a file."""

import mmap
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.matrix.communicator import Communicator
from lightning_kan.matrix.spill import reserved_file

PRIVATE = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0) if os.name == "posix" else 0
"""With MAP_NORESERVE, which Python names only from 3.13. Linux would refuse a mapping larger than its memory."""
_LARGE_BYTES, _PIECE_BYTES = 4 << 20, 2 << 20


class Part(NamedTuple):
    """One rank's rows of a tensor. The methods are collective.

    The whole is every rank's first segment, then every rank's second, and so on. If it is `interleaved` there is one
    segment, and row `r` of the whole is row `r // ranks` of rank `r % ranks`.
    """

    segments: Sequence[Tensor]
    interleaved: bool = False

    @property
    def row_bytes(self) -> int:
        return self.segments[0].shape[1:].numel() * self.segments[0].element_size()

    def rows(self, communicator: Communicator) -> int:
        return int(communicator.reduce_numbers([sum(map(len, self.segments))])[0])

    def is_large(self, communicator: Communicator) -> bool:
        return self.rows(communicator) * self.row_bytes >= _LARGE_BYTES

    def pieces(self, communicator: Communicator, takers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Share the whole among the ranks `takers`. Yield this one's runs of rows, each after the row it starts at."""
        step, before = max(1, _PIECE_BYTES // max(self.row_bytes, 1) // communicator.size), 0
        for rows in self.segments:
            counts = communicator.counts_from([len(rows)] * communicator.size)
            for first, piece in (_stripes if self.interleaved else _runs)(rows, counts, step, communicator, takers):
                if len(piece):
                    yield before + first, piece
            before += sum(counts)

    def mapped(self, file: IO[bytes], offset: int, rows: int) -> Tensor:
        """Return the whole, which lies in a file. It takes no memory until it is read, and changes are not stored."""
        like, memory = self.segments[0], mmap.mmap(file.fileno(), 0, PRIVATE)
        values = torch.frombuffer(memory, dtype=like.dtype, count=rows * like.shape[1:].numel(), offset=offset)
        return values.view(rows, *like.shape[1:])

    def collected(self, communicator: Communicator) -> Tensor:
        """Return the whole on rank 0's host, or mapped from its disk if it is large. Other ranks get no rows."""
        like = self.segments[0]
        if communicator.size == 1:
            return (like if len(self.segments) == 1 else torch.cat([*self.segments])).cpu()
        rows, file = self.rows(communicator) * (communicator.rank == 0), None
        with communicator.together():
            if rows * self.row_bytes >= _LARGE_BYTES:
                file = reserved_file(rows * self.row_bytes)
        if file is None:
            whole = torch.empty(rows, *like.shape[1:], dtype=like.dtype, device="cpu")
            for first, piece in self.pieces(communicator, [0]):
                whole[first : first + len(piece)] = piece
            return whole
        with file:
            for first, piece in self.pieces(communicator, [0]):
                write_at(file.fileno(), first * self.row_bytes, as_bytes(piece))
            return self.mapped(file, 0, rows)


def collected(state: Mapping[str, Tensor | Part], communicator: Communicator) -> dict[str, Tensor]:
    return {name: each.collected(communicator) if isinstance(each, Part) else each for name, each in state.items()}


def load_interleaved(own: Tensor, whole: Tensor, communicator: Communicator) -> None:
    """Fill this rank's interleaved rows. Each reads only its stripes of the whole, and deals them out. Collective."""
    size, rank = communicator.size, communicator.rank
    step = max(1, _PIECE_BYTES // (whole.shape[1:].numel() * whole.element_size() * size))
    for turn in steps(-(-len(whole) // size), step * size):
        firsts = range(turn.start, turn.start + step * size, step)
        stripe = whole[firsts[rank] * size : (firsts[rank] + step) * size]
        sent, received = [stripe[other::size] for other in range(size)], [len(own[at : at + step]) for at in firsts]
        own[turn] = communicator.exchange(torch.cat(sent), [*map(len, sent)], received)


def as_bytes(rows: Tensor) -> memoryview:
    return rows.reshape(-1).view(torch.uint8).numpy().data


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        offset, data = offset + written, data[written:]


def _runs(
    rows: Tensor, counts: list[int], step: int, communicator: Communicator, takers: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """A taker keeps its own rows, and the first taker gets everybody else's too."""
    rank, goes_to = communicator.rank, [each if each in takers else takers[0] for each in range(len(counts))]
    for turn in steps(max(counts), step):
        lengths = [len(range(count)[turn]) for count in counts]
        sent = [lengths[rank] * (other == goes_to[rank]) for other in range(len(counts))]
        received = [length * (taker == rank) for length, taker in zip(lengths, goes_to, strict=True)]
        for source, piece in enumerate(
            communicator.exchange(rows[turn].cpu().contiguous(), sent, received).split(received)
        ):
            yield sum(counts[:source]) + turn.start, piece


def _stripes(
    rows: Tensor, counts: list[int], step: int, communicator: Communicator, takers: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """In each turn, each taker gets `step` rows from every rank, which together are a run of the whole."""
    size = communicator.size
    for turn in steps(max(counts), step * len(takers)):
        stripes = {taker: slice(at := turn.start + k * step, at + step) for k, taker in enumerate(takers)}
        sent = [len(rows[stripes.get(other, slice(0))]) for other in range(size)]
        own = stripes.get(communicator.rank, slice(0, 0))
        received = [len(range(count)[own]) for count in counts]
        piece = torch.empty_like(got := communicator.exchange(rows[turn].cpu().contiguous(), sent, received))
        for source, theirs in enumerate(got.split(received)):
            piece[source::size] = theirs
        yield own.start * size, piece
