"""What a model takes from the data before it can be built. A checkpoint stores it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from lightning_kan.models.columns import Columns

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
    """Builtins only, so that it loads with `weights_only=True`.

    Attributes:
        kind: Whether the outputs are independent labels, classes of which each row has one, or numbers.
        widths: Those of the input, the hidden layers and the output.
        members: How many networks are averaged.
        columns, gains: Those of the `tabular` recipe, or None for `fastkan`.
        means, spreads: Each output's mean in the training rows, which for a label or a class is its share, and its
            standard deviation.
    """

    kind: Kind
    widths: list[int]
    members: int
    columns: Columns | None
    gains: Gains | None
    means: list[float]
    spreads: list[float]

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, state: dict[str, Any]) -> Self:
        columns, gains = state["columns"], state["gains"]
        parts: dict[str, Any] = {"columns": columns and Columns(**columns), "gains": gains and Gains(**gains)}
        return cls(**state | parts)
