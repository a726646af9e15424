"""The distributed matrix."""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, Self

import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan._core.partition import checked_counts, parts
from lightning_kan.matrix import elementwise, products, reductions, sparse
from lightning_kan.matrix.communicator import Communicator
from lightning_kan.matrix.partitioned import RowPartitioned, Split, View, axis_of, oriented

_FLOATS = (torch.float32, torch.float64)


def _operator(operation: elementwise.Operation, *, reflected: bool = False) -> Callable[..., "DistMatrix"]:
    def method(self: "DistMatrix", other: Any) -> "DistMatrix":
        return _combined(operation, other, self) if reflected else _combined(operation, self, other)

    return method


class DistMatrix:
    """A dense or sparse matrix (m, n) whose rows or columns are split over ranks, in shares of any size.

    A plain tensor beside it counts as replicated: the same on every rank. All ranks must make the same calls. Only
    `gather` ever puts the whole matrix in one place.

    Args:
        local: This rank's rows (own, n) or columns (m, own), as a tensor, array or SciPy sparse matrix. `own` may be 0.
        split: Which of the two they are.
        communicator: The ranks. By default those of the default process group, or this process alone.

    Example:
        >>> x = DistMatrix(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
        >>> x.mean(0), (x.T @ x).tolist()
        (tensor([2., 3.]), [[10.0, 14.0], [14.0, 20.0]])
    """

    __array_ufunc__ = None  # NumPy then leaves `array + matrix` to this class.

    def __init__(self, local: Any, split: Split = "rows", communicator: Communicator | None = None) -> None:
        communicator = communicator or Communicator.world()
        with communicator.together():
            rows = oriented(_checked(local), split)
        found = communicator.gather_objects((rows.shape[0], (rows.shape[1], str(rows.dtype), str(rows.layout), split)))
        if len(kinds := {kind for _, kind in found}) > 1:
            raise ValueError(f"the ranks' shares must agree in width, type, layout and split; got {sorted(kinds)}")
        self._view = View(RowPartitioned(rows, [count for count, _ in found], communicator), split)

    # Making one.

    @classmethod
    def scatter(
        cls,
        whole: Any,
        split: Split = "rows",
        *,
        source: int = 0,
        counts: Sequence[int] | None = None,
        communicator: Communicator | None = None,
    ) -> Self:
        """Deal out the matrix of rank `source`. The other ranks' `whole` is not looked at."""
        ranks = communicator or Communicator.world()
        with ranks.together():
            if not 0 <= source < ranks.size:
                raise ValueError(f"source is {source}, but the ranks are 0 to {ranks.size - 1}")
            rows = oriented(_checked(whole), split).to(ranks.device) if ranks.rank == source else None
        about: Any = None if rows is None else (*rows.shape, rows.dtype, sparse.is_sparse(rows))
        total, width, dtype, is_sparse = ranks.gather_objects(about)[source]
        if rows is None:
            rows = torch.empty(0, width, dtype=dtype, device=ranks.device)
            if is_sparse:
                nothing = rows.flatten()
                rows = sparse.from_entries(nothing, nothing, nothing, rows.shape)
        held = [total * (rank == source) for rank in range(ranks.size)]
        return cls._of(View(RowPartitioned(rows, held, ranks), split).resplit(split, counts))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        split: Split = "rows",
        *,
        dtype: torch.dtype | None = None,
        counts: Sequence[int] | None = None,
        communicator: Communicator | None = None,
    ) -> Self:
        """Read any file or URL that `MatrixDataModule` reads. Where the format allows, a rank reads only its part."""
        from lightning_kan.data.matrices import open_matrix

        ranks = communicator or Communicator.world()
        if dtype not in (None, *_FLOATS):
            raise ValueError(f"dtype is {dtype}; give torch.float32 or torch.float64")
        with ranks.together():
            source = open_matrix(path)
            axis = axis_of(split)
            shares = checked_counts(counts, source.shape[axis], ranks.size)
            rows = sparse.as_matrix(source.read(parts(shares)[ranks.rank], axis, dtype)).to(ranks.device)
        return cls._of(View(RowPartitioned(rows, shares, ranks), split))

    @classmethod
    def random(
        cls,
        shape: tuple[int, int],
        split: Split = "rows",
        *,
        seed: int,
        distribution: Literal["uniform", "normal"] = "uniform",
        dtype: torch.dtype = torch.float32,
        counts: Sequence[int] | None = None,
        communicator: Communicator | None = None,
    ) -> Self:
        """Draw a matrix that depends on the seed alone: not on the ranks, the split or the device."""
        if distribution not in ("uniform", "normal"):
            raise ValueError(f"distribution must be 'uniform' or 'normal'; got {distribution!r}")
        ranks, axis = communicator or Communicator.world(), axis_of(split)
        shares = checked_counts(counts, shape[axis], ranks.size)
        ranges = [range(size) for size in shape]
        ranges[axis] = ranges[axis][parts(shares)[ranks.rank]]
        local = rng.draw(seed, *ranges, normal=distribution == "normal", dtype=dtype).to(ranks.device)
        return cls._of(View(RowPartitioned(oriented(local, split), shares, ranks), split))

    @classmethod
    def from_dtensor(cls, tensor: Any) -> Self:
        """Take a 2-D `DTensor` that is sharded along one axis over the default process group."""
        if tensor.ndim != 2 or len(tensor.placements) != 1 or not tensor.placements[0].is_shard():
            raise ValueError(f"give a 2-D DTensor with one Shard placement; got {tensor.shape}, {tensor.placements}")
        return cls(tensor.to_local(), "columns" if tensor.placements[0].dim else "rows")

    # What it is.

    @property
    def shape(self) -> tuple[int, int]:
        return self._view.shape

    @property
    def split(self) -> Split:
        return self._view.split

    @property
    def communicator(self) -> Communicator:
        """The ranks that hold it."""
        return self._stored.communicator

    @property
    def local(self) -> Tensor:
        """This rank's share, as a view. If sparse it is CSR for rows and CSC for columns."""
        return self._stored.rows if self.split == "rows" else self._stored.rows.t()

    @property
    def part(self) -> slice:
        """Which rows or columns this rank holds."""
        return self._stored.part

    @property
    def counts(self) -> list[int]:
        """How many rows or columns each rank holds."""
        return list(self._stored.counts)

    @property
    def dtype(self) -> torch.dtype:
        return self._stored.rows.dtype

    @property
    def device(self) -> torch.device:
        return self._stored.rows.device

    @property
    def is_sparse(self) -> bool:
        return sparse.is_sparse(self._stored.rows)

    def __repr__(self) -> str:
        layout = "sparse" if self.is_sparse else "dense"
        return f"DistMatrix({self.shape[0]} x {self.shape[1]}, {layout} {self.dtype}, {self.split} as {self.counts})"

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a DistMatrix is never gathered silently: call gather(), or take this rank's share as .local")

    def __bool__(self) -> NoReturn:
        raise TypeError("a DistMatrix is neither true nor false: reduce it first, as with amax()")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a DistMatrix cannot be compared: reduce the difference, as with abs(a - b).amax()")

    __hash__ = object.__hash__

    # Other forms of it.

    @property
    def T(self) -> Self:
        """The transpose. Nothing moves: rows become columns."""
        return self._of(View(self._stored, "columns" if self.split == "rows" else "rows"))

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        """Change the type or device, as `Tensor.to` does."""
        return self._with_rows(self._stored.rows.to(*arguments, **keywords))

    def to_dense(self) -> Self:
        return self._with_rows(sparse.dense(self._stored.rows))

    def resplit(self, split: Split, counts: Sequence[int] | None = None) -> Self:
        """Return the same matrix in other shares, by default even ones."""
        return self._of(self._view.resplit(split, counts))

    def gather(self, to: int | None = None) -> Tensor | None:
        """Return the whole matrix on every rank, or on rank `to` and None elsewhere."""
        ranks = self.communicator
        if to is None:
            return self._view.gathered()
        if not 0 <= to < ranks.size:
            raise ValueError(f"to is {to}, but the ranks are 0 to {ranks.size - 1}")
        rows = self._stored.repartitioned([self._stored.shape[0] * (rank == to) for rank in range(ranks.size)]).rows
        return oriented(rows, self.split) if ranks.rank == to else None

    def to_dtensor(self, mesh: Any) -> Any:
        """Return a dense matrix as a `DTensor` on a 1-D device mesh of the same ranks."""
        from torch.distributed.tensor import DTensor, Shard

        if self.is_sparse:
            raise ValueError("a DTensor cannot be sparse: call to_dense() first")
        total, ranks = self._stored.shape[0], len(self.counts)
        chunk = -(-total // ranks)
        local = self.resplit(self.split, [max(0, min(chunk, total - rank * chunk)) for rank in range(ranks)]).local
        placement, shape = Shard(self._view.axis), torch.Size(self.shape)
        return DTensor.from_local(local.contiguous(), mesh, [placement], shape=shape, stride=(shape[1], 1))

    # Element by element.

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply an element-wise function. For a sparse matrix it must keep zero at zero."""
        return self._with_rows(elementwise.apply(function, self._stored.rows))

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)

    def __neg__(self) -> Self:
        return self.map(torch.neg)

    def __abs__(self) -> Self:
        return self.map(torch.abs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Serve `torch.exp(matrix)`, `tensor + matrix` and their like."""
        name, keywords = function.__name__.strip("_"), keywords or {}
        rest = [*arguments[1:], *keywords.values()]
        if name in elementwise.FUNCTIONS and all(each is None or isinstance(each, int | float) for each in rest):
            return arguments[0].map(lambda values: function(values, *arguments[1:], **keywords))
        in_place = function.__name__ == f"{name}_"  # A plain tensor cannot take a split result.
        if len(arguments) == 2 and not keywords and not in_place:
            left, right = arguments
            if name in elementwise.OPERATIONS:
                return _combined(elementwise.OPERATIONS[name], left, right)
            if name in ("matmul", "mm"):
                return left @ right if isinstance(left, cls) else right.__rmatmul__(left)
        raise TypeError(
            f"torch.{function.__name__} does not take a DistMatrix in this way: use its methods, map(), or gather() it"
        )

    # Reductions. Each returns a plain tensor, the same on every rank.

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduced(reductions.total(self._stored, self._axis(dim)), dim, keepdim)

    def mean(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        axis = self._axis(dim)
        return self._reduced(reductions.total(self._stored, axis) / reductions.count(self._stored, axis), dim, keepdim)

    def var(self, dim: int | None = None, keepdim: bool = False, *, correction: int = 1) -> Tensor:
        axis = self._axis(dim)
        freedom = max(0, reductions.count(self._stored, axis) - correction)
        return self._reduced(reductions.squared_deviations(self._stored, axis) / freedom, dim, keepdim)

    def std(self, dim: int | None = None, keepdim: bool = False, *, correction: int = 1) -> Tensor:
        return self.var(dim, keepdim, correction=correction).sqrt()

    def norm(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """Return the Frobenius norm, or the Euclidean norms along `dim`."""
        return self._reduced(reductions.total((self * self)._stored, self._axis(dim)).sqrt(), dim, keepdim)

    def amax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduced(reductions.extreme(self._stored, self._axis(dim), "max"), dim, keepdim)

    def amin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduced(reductions.extreme(self._stored, self._axis(dim), "min"), dim, keepdim)

    def diagonal(self, offset: int = 0) -> Tensor:
        return reductions.diagonal(self._stored, offset if self.split == "rows" else -offset)

    def fill_diagonal_(self, values: Tensor | float) -> Self:
        """Write a number, or one for each place, on the diagonal of a dense matrix."""
        if self.is_sparse:
            raise ValueError("a sparse matrix cannot be written in place: call to_dense() first")
        whole = torch.as_tensor(values, dtype=self.dtype, device=self.device).expand(min(self.shape))
        self._stored.rows.diagonal(self.part.start).copy_(whole[self.part])
        return self

    def cumsum(self, dim: int) -> Self:
        """Return the running sums, which are dense."""
        return self._of(View(reductions.running_sums(self._stored, self._axis(dim) or 0), self.split))

    # Products. They are dense.

    def matmul(self, other: Any, split: Split | None = None) -> "DistMatrix | Tensor":
        """Multiply by a `DistMatrix`, or by a replicated matrix or vector.

        The product keeps this matrix's split by rows, or else the other's split by columns. With neither it is a sum
        over the ranks, and comes back replicated. `split` asks for a split result in any case. A vector is replicated.
        """
        right = other._view if isinstance(other, DistMatrix) else sparse.as_matrix(other).to(self.device)
        product = products.multiply(self._view, right, split)
        return self._of(product) if isinstance(product, View) else product

    def __matmul__(self, other: Any) -> Any:
        return self.matmul(other)

    def __rmatmul__(self, other: Any) -> Any:
        other = sparse.as_matrix(other)
        if other.ndim not in (1, 2) or other.shape[-1] != self.shape[0]:
            raise ValueError(f"cannot multiply a matrix shaped {tuple(other.shape)} by one shaped {self.shape}")
        return self.T.matmul(other) if other.ndim == 1 else self.T.matmul(sparse.transposed(other)).T

    def cdist(self, other: Any = None, p: float = 2.0) -> Self:
        """Return the distance from each row to each row of `other`, by default this matrix. It is split by rows."""
        if other is not None and not isinstance(other, DistMatrix):
            other = DistMatrix(_checked(other).to(self.device), "rows", Communicator())
        ours = self._view.split_by("rows")
        theirs = ours if other is None else other._view.split_by("rows")
        if theirs.shape[1] != self.shape[1]:
            raise ValueError(f"the points have {self.shape[1]} and {theirs.shape[1]} coordinates; give them the same")
        points = theirs.stored.with_rows(theirs.stored.rows.to(self.dtype))
        return self._of(View(products.distances(ours.stored, points, p), "rows"))

    @classmethod
    def _of(cls, view: View) -> Self:
        """Wrap a view, with no communication."""
        matrix = object.__new__(cls)
        matrix._view = view
        return matrix

    @property
    def _stored(self) -> RowPartitioned:
        return self._view.stored

    def _with_rows(self, rows: Tensor) -> Self:
        return self._of(self._view.with_rows(rows))

    def _axis(self, dim: int | None) -> int | None:
        """Return the axis of the stored matrix that `dim` stands for."""
        if dim not in (None, -2, -1, 0, 1):
            raise ValueError(f"dim is {dim}, but a matrix has only 0 and 1")
        return None if dim is None else (dim + self._view.axis) % 2

    def _reduced(self, result: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        result = result.to(self.dtype)
        if not keepdim:
            return result
        return result.reshape(1, 1) if dim is None else result.unsqueeze(dim)


def _combined(operation: elementwise.Operation, left: Any, right: Any) -> DistMatrix:
    return DistMatrix._of(elementwise.combine_split(operation, _operand(left), _operand(right)))


def _operand(given: Any) -> elementwise.Operand:
    if isinstance(given, DistMatrix):
        return given._view
    return given if isinstance(given, int | float) else sparse.as_matrix(given)


def _checked(given: Any) -> Tensor:
    matrix = sparse.as_matrix(given)
    if matrix.ndim != 2 or matrix.dtype not in _FLOATS:
        raise ValueError(f"give a matrix of float32 or float64; got {matrix.dtype} shaped {tuple(matrix.shape)}")
    return matrix
