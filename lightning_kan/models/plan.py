"""What a model takes from the data before it can be built. A checkpoint stores it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from lightning_kan.models.columns import Columns
from lightning_kan.models.derived import Derived

Kind = Literal["labels", "classes", "numbers"]


@dataclass(frozen=True)
class Gains:
    """What the `tabular` recipe multiplies each kind of weight by.

    Those of the first layer, from `count` to `fine`, are for ten features, and shrink with the root of their number.
    """

    count: float
    line: float
    rank: float
    curve: float
    fine: float
    hidden: float
    hidden_curve: float


@dataclass(frozen=True)
class Plan:
    """The shape of a KAN, and its targets' statistics. It holds builtins only, so it loads with `weights_only=True`.

    Attributes:
        kind: Whether the outputs are independent labels, classes of which each row has one, or numbers.
        widths: Those of the input, the hidden layers and the output.
        members: How many networks are averaged.
        columns, gains: Those of the `tabular` recipe, or None for `fastkan`.
        means, spreads: Each output's mean in the training rows, which for a label or a class is its share, and its
            standard deviation.
        derived: The columns that the `tabular` recipe derives from x, to which `columns` then refer. A network of
            format 1 has none, and no gates.
        learned_levels: The rows of its table of weights for the levels of categories.
        signal: The share of the targets' variance that a short trial fit explained in held-out rows.
        rows: How many training rows it was planned on.
        layers: For a FastKAN that was trained elsewhere, its further arguments.
    """

    kind: Kind
    widths: list[int]
    members: int
    columns: Columns | None
    gains: Gains | None
    means: list[float]
    spreads: list[float]
    derived: Derived | None = None
    learned_levels: int = 0
    signal: float = 0.5
    rows: int = 65536
    layers: dict[str, Any] | None = None

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, state: dict[str, Any]) -> Self:
        columns, gains, derived = state["columns"], state["gains"], state.get("derived")
        parts: dict[str, Any] = {"columns": columns and Columns(**columns), "gains": gains and Gains(**gains)}
        parts["derived"] = derived and Derived.from_stored(derived)
        return cls(**state | parts)
