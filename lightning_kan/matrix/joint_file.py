"""One ordinary checkpoint file, into which each rank writes its own parts.

Rank 0 saves the checkpoint with a hole for each large tensor. Every rank that can open the file then fills some of the
holes, and rank 0 enters their checksums. A folder of shards, as `torch.distributed.checkpoint` writes, would open
neither with `load_from_checkpoint` nor in place of an earlier file at one stroke.
"""

import functools
import mmap
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import IO, Any

import torch
from torch import Tensor

from lightning_kan._core.checkpoint import save_into
from lightning_kan._core.files import AnyPath, replacing
from lightning_kan.matrix.communicator import Communicator
from lightning_kan.matrix.parts import PRIVATE, Part, as_bytes, write_at

_TAG_BYTES = 16
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # CRC-32's, in which the highest bit is the lowest power.


def begin_joint_checkpoint(
    checkpoint: dict[str, Any] | None, parts: Mapping[str, Part], path: AnyPath, communicator: Communicator
) -> tuple[Callable[[], None], dict[str, Tensor]]:
    """Write rank 0's checkpoint with the `parts` added to its state dict. Collective.

    Return the rest of the write, as `begin_checkpoint` does, and on rank 0 the whole tensors, mapped from the file.
    """
    rows = {name: part.rows(communicator) for name, part in parts.items()}
    with ExitStack() as stack:
        layout = None
        with communicator.together():
            if checkpoint is not None:
                file = stack.enter_context(replacing(path))
                layout = os.path.abspath(file.name), _save_with_holes(checkpoint, parts, rows, file)
        name, offsets = communicator.gather_objects(layout)[0] or ("", {})
        sums = communicator.gather_objects(_fill(name, offsets, parts, communicator))
        with communicator.together():
            whole = {key: part.segments[0][:0].cpu() for key, part in parts.items()}
            if checkpoint is not None:
                with open(name, "r+b") as filled:
                    _enter_checksums(filled, {offsets[key]: [p for own in sums for p in own[key]] for key in parts})
                    whole = {key: part.mapped(filled, offsets[key], rows[key]) for key, part in parts.items()}
        return stack.pop_all().close, whole


class _Skipping:
    """A file for `torch.save` that leaves a hole for each tensor that begins with one of the `tags`."""

    def __init__(self, file: IO[bytes], tags: dict[bytes, str]) -> None:
        self._file, self._tags, self.flush = file, tags, file.flush
        self.offsets: dict[str, int] = {}

    def write(self, data: memoryview) -> None:
        if (name := self._tags.get(bytes(data[:_TAG_BYTES]))) is None:
            self._file.write(data)
        else:
            self.offsets[name] = self._file.seek(len(data), os.SEEK_CUR) - len(data)


def _save_with_holes(
    checkpoint: dict[str, Any], parts: Mapping[str, Part], rows: dict[str, int], file: IO[bytes]
) -> dict[str, int]:
    """Return where each part's hole begins."""
    tags, state = {uuid.uuid4().bytes: name for name in parts}, checkpoint["state_dict"].copy()
    for tag, name in tags.items():
        # Pages that are only read stay the system's one page of zeros, so this stand-in takes no memory.
        zeros = mmap.mmap(-1, rows[name] * parts[name].row_bytes, PRIVATE)
        zeros[:_TAG_BYTES], like = tag, parts[name].segments[0]
        state[name] = torch.frombuffer(zeros, dtype=like.dtype).view(rows[name], *like.shape[1:])
    save_into(checkpoint | {"state_dict": state}, skipping := _Skipping(file, tags))
    return {name: skipping.offsets[name] for name in parts}


def _fill(
    name: str, offsets: dict[str, int], parts: Mapping[str, Part], communicator: Communicator
) -> dict[str, list[tuple[int, int, int]]]:
    """Write this rank's pieces, and return the first row, the length and the checksum of each."""
    sums: dict[str, list[tuple[int, int, int]]] = {key: [] for key in parts}
    with ExitStack() as stack:
        descriptor, failure = -1, None
        with communicator.together(), suppress(OSError) if communicator.rank else nullcontext():  # Another machine's.
            stack.callback(os.close, descriptor := os.open(name, os.O_WRONLY))
        able = communicator.gather_objects(descriptor >= 0 and _can_lock(descriptor))
        writers = [rank for rank, can in enumerate(able) if rank == 0 or (can and able[0])]
        for key, part in parts.items():
            for first, piece in part.pieces(communicator, writers):
                data, offset = as_bytes(piece), offsets[key] + first * part.row_bytes
                sums[key].append((first, len(data), zlib.crc32(data)))
                try:
                    with _locked(descriptor, offset, len(data)) if len(writers) > 1 else nullcontext():
                        write_at(descriptor, offset, data)
                except OSError as error:  # The other ranks are in the middle of their exchanges.
                    failure = error
        with communicator.together():
            if failure is not None:
                raise failure
    return sums


@contextmanager
def _locked(descriptor: int, offset: int, length: int) -> Iterator[None]:
    """Hold a range of bytes. Over NFS that keeps two machines from spoiling a page that they share."""
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_EX, length, offset)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, length, offset)


def _can_lock(descriptor: int) -> bool:
    with suppress(OSError), _locked(descriptor, 0, 1):
        return True
    return False


def _enter_checksums(file: IO[bytes], holes: dict[int, list[tuple[int, int, int]]]) -> None:
    """A zip archive has each member's in its directory, and after its data."""
    with zipfile.ZipFile(file) as archive:
        members, entry = archive.infolist(), archive.start_dir
    for member in members:
        file.seek(member.header_offset + 26)
        offset = member.header_offset + 30 + sum(int.from_bytes(file.read(2), "little") for _ in range(2))
        if offset in holes:
            total = 0
            for _, length, checksum in sorted(holes[offset]):
                total = _product(total, _shift(length)) ^ checksum
            for place in (entry + 16, offset + member.file_size + 4):
                file.seek(place)
                file.write(total.to_bytes(4, "little"))
        entry += 46 + len(member.filename.encode()) + len(member.extra) + len(member.comment)
    file.flush()


@functools.lru_cache
def _shift(length: int) -> int:
    """Return the polynomial x ** (8 * length), by which a checksum is multiplied when so many bytes follow."""
    if length <= 1:
        return _ONE >> 8 * length
    return _product(_product(half := _shift(length // 2), half), _shift(length % 2))


def _product(a: int, b: int) -> int:
    total = 0
    for power in range(32):
        total ^= b * (a >> 31 - power & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return total
