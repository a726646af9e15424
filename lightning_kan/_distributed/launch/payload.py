"""What a new worker needs from the calling process, written once to a file that all workers map.

Large arrays and tensors are stored beside the pickle, not in it. Workers map them copy-on-write, so they share one
copy of a data set. Where it is safe, the caller gives up its own memory for that copy too. The file has no name, and so
cannot be left behind.
"""

import ctypes
import io
import mmap
import os
import pickle
import sys
import types
from collections.abc import Iterable
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from lightning_kan._core import internals

_SHARED_FROM_BYTES = 1 << 20
_MOVED_FROM_BYTES = 16 << 20

Layout = list[tuple[int, int]]
"""The offset and length of the pickle, then of each large buffer."""


def write_payload(file: IO[bytes], value: Any, movable: Iterable[torch.Tensor] = ()) -> Layout:
    """Pickle `value`, with classes from a script or notebook by value. Raises `TypeError` if that cannot be done.

    The caller's very large tensors are then pointed at the file, unless something outside `value` may share their
    memory. `movable` vouches for tensors that were made from NumPy arrays, of which that cannot be known.
    """
    buffers: list[memoryview] = []

    def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SHARED_FROM_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    stream = io.BytesIO()
    pickler = _Pickler(stream, protocol=5, buffer_callback=keep_in_pickle)
    try:
        pickler.dump(value)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"kan_ps sends the module, data and callbacks to its workers by pickle, which failed: {error}. Create that "
            "object in a `setup` hook, which every worker runs, rather than before fit."
        ) from error
    finally:
        for module in pickler.sent_by_value:
            cloudpickle.unregister_pickle_by_value(module)
    layout: Layout = []
    for block in (stream.getbuffer(), *buffers):
        start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
        layout.append((start, file.write(block)))
    file.flush()
    memory = _mapped(file.fileno())
    vouched_for = {tensor.untyped_storage().data_ptr() for tensor in movable}
    for buffer, (start, length) in zip(buffers, layout[1:], strict=True):
        address = np.frombuffer(buffer, dtype=np.uint8).ctypes.data
        views = pickler.views.get((address, length), [])
        if views and length >= _MOVED_FROM_BYTES and _may_move(views, vouched=address in vouched_for):
            storage = torch.frombuffer(memory[start : start + length], dtype=torch.uint8).untyped_storage()
            for view in views:
                view.set_(storage, view.storage_offset(), view.shape, view.stride())
    return layout


def read_payload(descriptor: int, layout: Layout) -> Any:
    memory = _mapped(descriptor)
    stream, *buffers = (memory[start : start + length] for start, length in layout)
    return pickle.loads(stream, buffers=buffers)


def _mapped(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def _may_move(views: list[torch.Tensor], *, vouched: bool) -> bool:
    storage = views[0].untyped_storage()
    # A storage stops being resizable once NumPy or a file has a hand in it.
    private = storage.resizable() and not storage.is_shared() and not views[0].is_pinned()
    if any(view.is_inference() for view in views):
        return False
    return vouched or (private and internals.tensors_on_storage(views[0]) == len(views))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sent_by_value: list[types.ModuleType] = []
        self.views: dict[tuple[int, int], list[torch.Tensor]] = {}
        """The large tensors met, by the address and size of their storage."""
        self._modules_seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._storages: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            self._send_by_value_unless_importable(value.__module__)
        elif _is_large_plain_tensor(value):
            storage = value.untyped_storage()
            key = storage.data_ptr(), storage.nbytes()
            self.views.setdefault(key, []).append(value)
            # Views of one storage must pickle the same array object, or each would be written again. It is not made
            # by `Tensor.numpy`, which would leave the caller's tensor unable to be resized.
            as_bytes = self._storages.setdefault(
                key, np.frombuffer((ctypes.c_uint8 * key[1]).from_address(key[0]), np.uint8)
            )
            return _view_of, (as_bytes, value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
        return super().reducer_override(value)

    def _send_by_value_unless_importable(self, name: str) -> None:
        """Catch a module that was loaded straight from a file, which a fresh interpreter could not find by name."""
        if name in self._modules_seen:
            return
        self._modules_seen.add(name)
        module = sys.modules.get(name)
        if module is None or not (getattr(module, "__file__", None) or "").endswith(".py"):
            return
        if not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
            self.sent_by_value.append(module)


def _is_large_plain_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_conj() or value.is_neg() or vars(value))
        and value.untyped_storage().nbytes() >= _SHARED_FROM_BYTES
    )


def _view_of(
    data: NDArray[np.uint8], dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(data).untyped_storage(), offset, shape, stride)
