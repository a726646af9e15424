"""What the parts of a network share while a pass through it is recorded.

A *panel* holds a tile of rows: a feature in each of its own rows, and one of the tile's rows in each lane. Lanes beyond
the last row repeat it, and have no gradient.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_kan._native.products import transpose
from lightning_kan._native.program import COUNT, PADDED_COUNT, START, Matrix, Program, Symbol
from lightning_kan._native.target import LANES

TILE = max(32, 4 * LANES)
SLAB = 512
"""The most rows in one run of a backward pass, which bounds its memory."""


class Pass(Program):
    """A program over the rows of x, with or without gradients.

    Attributes:
        weights: Those that have a gradient, in the order in which these lie in one array.
    """

    def __init__(self, *, backward: bool) -> None:
        super().__init__()
        self.backward = backward
        self.rows, self.tiles, self.seed, self._gradients = (self.input() for _ in range(4))
        self.ones = self.view(torch.ones(SLAB, dtype=torch.float32, device="cpu"))
        self.weights: list[Tensor] = []
        self.streams = self.gradient_size = 0

    def run_on(self, rows: int, gradients: Tensor | None, *addresses: int) -> None:
        seed = int(torch.randint(2**31, (), device="cpu")) if self.streams else 0
        where = 0 if gradients is None else gradients.data_ptr()
        self.run(rows, -(-rows // TILE), seed, where, *addresses, alone=rows <= TILE)

    def given(self, columns: int) -> Matrix:
        """Return this tile's rows of the matrix whose address is the next input."""
        return Matrix(self.input(), self.rows, columns, columns).take(START, COUNT)

    def read(self, panel: Matrix, rows: Matrix) -> None:
        self.add(transpose, panel, panel.step, rows, rows.step, rows.rows, rows.columns)

    def panel(self, features: int) -> Matrix:
        return replace(self.scratch(features, TILE), columns=PADDED_COUNT)

    def lasting_panel(self, features: int) -> tuple[Matrix, Matrix]:
        """Return a panel with any step, and what a backward pass's later tasks see of all the tiles' panels."""
        if not self.backward:
            return (panel := self.panel(features)), panel
        whole = self.shared(features, SLAB)
        return whole.cut(START, PADDED_COUNT), whole.cut(0, self.rows)

    def lasting_rows(self, columns: int) -> tuple[Matrix, Matrix]:
        """The same for a matrix that has the tile's rows as its own."""
        if not self.backward:
            return (rows := self.scratch(TILE, columns).take(0, PADDED_COUNT)), rows
        whole = self.shared(SLAB, columns)
        return whole.take(START, PADDED_COUNT), whole.take(0, self.rows)

    def tile_sums(self, rows: int, columns: int) -> tuple[Matrix, Matrix]:
        """Return a matrix for each tile with no padding, and all of them as the rows of another."""
        each = -(-rows * columns // TILE)
        whole = self.shared(1, each * SLAB).address
        own = Matrix(Symbol(whole.slot, whole.offset, 4 * each), rows, columns, columns)
        return own, Matrix(whole, self.tiles, each * TILE, each * TILE)

    def random(self, streams: int) -> int:
        """Return the first of some new streams of random numbers, each of which has one for every row."""
        self.streams += streams
        return self.streams - streams

    def gradient(self, weight: Tensor | None) -> Matrix:
        """Return where a weight's gradient goes, or with None the loss."""
        rows, columns = (1, 1) if weight is None else torch.atleast_2d(weight).shape
        self.weights += [] if weight is None else [weight]
        self.gradient_size += rows * columns
        return Matrix(Symbol(self._gradients.slot, 4 * (self.gradient_size - rows * columns)), rows, columns, columns)
