"""An encoded table whose rows are gathered and decoded on the device that trains, so that the host only moves bytes."""

import logging
import threading
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan._core.sizes import show_bytes
from lightning_kan._core.streams import uploaded
from lightning_kan.data.shards.decoding import Decoder
from lightning_kan.data.shards.encoding import EncodedShards

log = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.5
_BYTES_AT_A_TIME, _ROWS_CHECKED = 1 << 26, 256


def room_on(device: torch.device) -> int:
    """Returns how many bytes of a table `device` may be given to keep. A CPU already has them, and needs no copy."""
    return int(_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0


class DeviceTable:
    """Gives rows of `x` as float32 on `device`. Any thread may ask.

    A table that fits is put there at the first request, as it is stored. Otherwise each request copies its records
    through pinned memory. If the device does not decode a sample as the host does, the host decodes, with a warning.
    """

    def __init__(self, x: Tensor | EncodedShards, device: torch.device) -> None:
        self.x, self.device = x, device
        self._settling = threading.Lock()
        self._is_settled = False
        self._decoder: Decoder | None = None
        self._whole: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DeviceTable, (self.x, self.device)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def home(self) -> torch.device:
        """Where the rows lie, which is where their numbers are best worked out."""
        self._settle()
        return torch.device("cpu") if self._whole is None else self.device

    def index_select(self, dimension: int, rows: Tensor) -> Tensor:
        """The signature is that of `Tensor.index_select`. `rows` are on the CPU or at `home`."""
        assert dimension == 0
        self._settle()
        if self._whole is None:
            stored = uploaded(self.stored_rows(rows), self.device)
        else:
            stored = self._whole.index_select(0, uploaded(rows, self.device))
        return stored if self._decoder is None else self._decoder(stored)

    def stored_rows(self, rows: Tensor) -> Tensor:
        """The host's whole share: it copies these rows as they lie, into memory from which a GPU can fetch them."""
        pinned = self.device.type == "cuda"
        if isinstance(x := self.x, Tensor):
            return torch.index_select(
                x, 0, rows, out=torch.empty(len(rows), x.shape[1], dtype=x.dtype, pin_memory=pinned)
            )
        if self._decoder is None:
            return x.index_select(0, rows)
        words = torch.empty(len(rows), x.records.dtype.itemsize // 4, dtype=torch.int32, pin_memory=pinned)
        x.copy_records(rows.numpy(), words.numpy())
        return words

    def _settle(self) -> None:
        with self._settling:
            if self._is_settled:
                return
            if isinstance(self.x, EncodedShards):
                self._check_decoder(self.x)
            row = self.stored_rows(torch.zeros(1, dtype=torch.int64))
            if len(self) * row.nbytes <= room_on(self.device):
                with suppress(torch.OutOfMemoryError):  # Another worker on this GPU was first.
                    self._whole = self._put_whole(row)
            way = "is streamed to" if self._whole is None else "is kept on"
            log.info("The table (%s) %s %s.", show_bytes(len(self) * row.nbytes), way, self.device)
            if self.device.type == "cuda":  # Other threads have streams of their own.
                torch.cuda.current_stream(self.device).synchronize()
            self._is_settled = True

    def _check_decoder(self, shards: EncodedShards) -> None:
        rows = torch.from_numpy(np.linspace(0, len(shards) - 1, _ROWS_CHECKED).astype(np.int64))
        expected = shards.index_select(0, rows)
        try:
            self._decoder = Decoder(shards, self.device)
            found = self._decoder(uploaded(self.stored_rows(rows), self.device)).cpu()
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        except (AssertionError, RuntimeError, TypeError) as error:
            log.warning("%s could not decode the shards, so the host does, more slowly: %s", self.device, error)
            self._decoder = None

    def _put_whole(self, row: Tensor) -> Tensor:
        whole = torch.empty(len(self), row.shape[1], dtype=row.dtype, device=self.device)
        for part in steps(len(self), 1 + _BYTES_AT_A_TIME // row.nbytes):
            whole[part].copy_(self.stored_rows(torch.arange(part.start, part.stop)))
        return whole
