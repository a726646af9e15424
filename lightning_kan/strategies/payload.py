"""What a new worker needs from the calling process, written once to a file that all workers map.

Large arrays and tensors are stored beside the pickle, not in it. Workers map them copy-on-write, so they share one
copy of a data set. The file has no name, and so cannot be left behind.
"""

import io
import mmap
import os
import pickle
import sys
import tempfile
import types
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

_SHARED_FROM_BYTES = 1 << 20

Layout = list[tuple[int, int]]
"""The offset and length of the pickle, then of each large buffer."""


def open_payload_file() -> IO[bytes]:
    # A memory file is not bound by the size of /dev/shm, which is 64 MB in a default container.
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("kan_ps"), "w+b")
    return tempfile.TemporaryFile()


def write_payload(file: IO[bytes], value: Any) -> Layout:
    """Pickle `value`, with classes from a script or notebook by value. Raises `TypeError` if that cannot be done."""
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
    return layout


def read_payload(descriptor: int, layout: Layout) -> Any:
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    stream, *buffers = (memory[start : start + length] for start, length in layout)
    return pickle.loads(stream, buffers=buffers)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sent_by_value: list[types.ModuleType] = []
        self._modules_seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._storages: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            self._send_by_value_unless_importable(value.__module__)
        elif _is_large_plain_tensor(value):
            storage = value.untyped_storage()
            as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            # Views of one storage must pickle the same array object, or each would be written again.
            as_bytes = self._storages.setdefault((storage.data_ptr(), storage.nbytes()), as_bytes)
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
