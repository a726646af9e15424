"""Products with the kernel between some rows and the centres, which is streamed, and cached as far as there is room."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_kan.data.io.table import rows_in_a_chunk
from lightning_kan.matrix.blocks import Blocks, is_out_of_memory
from lightning_kan.solvers.falkon.kernel_functions import Kernel


def plain(kernel: Tensor, vectors: Tensor, weights: Tensor | None, shifts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `t = K v` (n, targets), and `K^T (weights t)` or `K^T shifts` (centres, targets), in float64."""
    forward = (kernel := kernel.double()) @ vectors
    amounts = shifts if weights is None else weights * forward
    return forward, torch.zeros_like(vectors) if amounts is None else kernel.T @ amounts


@dataclass(frozen=True)
class RowsOnDemand:
    """Sparse rows, of which a slice is made dense when it is asked for."""

    count: int
    read: Callable[[slice], Tensor]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> Tensor:
        return self.read(part)


class KernelProducts:
    def __init__(
        self,
        function: Kernel,
        x: Tensor | RowsOnDemand,
        centres: Tensor,
        blocks: Blocks,
        *,
        fused: bool,
        cached_rows: int = 0,
    ) -> None:
        like = x[:0]
        self._function, self._x, self._centres, self._blocks = function, x, centres.to(like), blocks
        self._packed, self._filled, width = None, False, len(centres)
        if fused and like.dtype == torch.float32:
            from lightning_kan.solvers.falkon.kernels import PackedCentres

            self._packed = PackedCentres(function, centres)
            width = self._packed.padded
        self._cache: Tensor | None = None
        try:
            self._cache = like.new_empty(min(cached_rows, len(x)), width) if cached_rows else None
        except Exception as error:
            if not is_out_of_memory(error):
                raise

    def drop_cache(self) -> bool:
        had_one, self._cache = self._cache is not None, None
        return had_one

    def __call__(
        self, vectors: Tensor, weights: Tensor | None = None, shifts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return what `plain` does, for all the rows."""
        if self._packed is not None:
            results = self._fused(vectors, weights, shifts)
            self._filled = True
            return results
        forward, back = vectors.new_empty(len(self._x), vectors.shape[1]), torch.zeros_like(vectors)

        def work(part: slice) -> Tensor:
            cached = None if self._cache is None else self._cache[part]
            if cached is not None and self._filled and len(cached) == part.stop - part.start:
                kernel = cached
            else:
                kernel = self._function(self._x[part], self._centres)
                if cached is not None:
                    cached.copy_(kernel[: len(cached)])
            amounts = (None if each is None else each[part] for each in (weights, shifts))
            forward[part], own = plain(kernel, vectors, *amounts)
            return own

        for own in self._blocks.map(len(self._x), work):
            back += own
        self._filled = True
        return forward, back

    def _fused(self, vectors: Tensor, weights: Tensor | None, shifts: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self._packed is not None
        if isinstance(self._x, Tensor):
            return self._packed.products(self._x, vectors, weights, shifts, self._cache, self._filled)
        forward, back = vectors.new_empty(len(self._x), vectors.shape[1]), torch.zeros_like(vectors)
        for start in range(0, len(forward), step := rows_in_a_chunk(self._centres.shape[1])):
            part = slice(start, min(start + step, len(forward)))
            own_weights, own_shifts, cache = (
                None if each is None else each[part] for each in (weights, shifts, self._cache)
            )
            is_known = self._filled and cache is not None and len(cache) == part.stop - start
            x = self._centres.new_empty(part.stop - start, 0) if is_known else self._x[part]
            forward[part], own = self._packed.products(x, vectors, own_weights, own_shifts, cache, self._filled)
            back += own
        return forward, back
