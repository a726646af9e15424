"""What the encoders of categories and of classes share: how they recognise a cell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lightning_kan.data.io.cells import MISSING, Cells, categories, category, merged
from lightning_kan.data.io.table import Table


@dataclass(frozen=True, kw_only=True)
class Categorical:
    """Spells any table's cells as training did, so that a CSV and a typed file of the same rows encode alike.

    A cell that training knows is never missing. Any other is missing if the training table or its own reads it so.

    Attributes:
        missing: The words that were missing cells in training, or None for those of a text file, `cells.MISSING`.
        exact: Whether spellings are kept apart, rather than merged.
    """

    missing: list[str] | None = None
    exact: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def known(self) -> list[str]:
        """The categories in order. An empty one stands for a missing cell."""
        raise NotImplementedError

    def spell(self, cell: object, words: frozenset[str] = frozenset()) -> str:
        """The category of a cell, in a column whose own missing cells are `words`."""
        if (spelling := category(cell, self._words, exact=self.exact)) in self._places:
            return spelling
        form = merged(cell) if self.exact else spelling
        return "" if form in words else self._stand_ins.get(form, spelling)

    def places(self, cells: Sequence[object], words: frozenset[str]) -> np.ndarray:
        """The place among `known` of each of these cells, or -1."""
        return np.array(self.listed_places(cells, words), np.int64)

    def listed_places(self, cells: Sequence[object], words: frozenset[str]) -> list[int]:
        places = self._places
        return [places[cell] if cell in places else places.get(self.spell(cell, words), -1) for cell in cells]

    def placed(self, table: Table, name: str, *, limited: bool = False) -> "Placed":
        """The cells of column `name`, and their places. `limited` is as for `Cells.of`."""
        cells = Cells.of_few(table, name) or Cells.of(table, name, limited=limited)
        return Placed(cells, self.places(cells.distinct, cells.missing))

    def categories_in(self, table: Table, name: str) -> tuple[list[str], np.ndarray]:
        """The sorted distinct categories of column `name`, and each row's index (n) among them."""
        cells = Cells.of(table, name, limited=True)
        return categories(cells, partial(self.spell, words=cells.missing))

    @cached_property
    def _words(self) -> frozenset[str]:
        return MISSING if self.missing is None else frozenset(self.missing)

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {spelling: place for place, spelling in enumerate(self.known)}

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        """The category of a truth value or a whole number that comes in another type, and so has no set spelling."""
        forms = [*map(merged, self.known)] if self.exact else self.known
        found = {}
        if self.exact:
            counts = Counter(forms)
            found = {
                form: spelling
                for form, spelling in zip(forms, self.known, strict=True)
                if counts[form] == 1 and (form in ("false", "true") or form.lstrip("-").isdecimal())
            }
        if len(forms) <= 3 and sorted(filter(None, forms)) == ["false", "true"]:
            found |= {"0": self.known[forms.index("false")], "1": self.known[forms.index("true")]}
        return found


class Placed(NamedTuple):
    """A column's cells, and the place of each distinct one among an encoder's `known`, or -1."""

    cells: Cells
    places: np.ndarray


def habits(words: frozenset[str], exact: bool) -> dict[str, Any]:
    """The fields of a `Categorical` that is fitted to a column whose missing cells are `words`."""
    return {"missing": None if words == MISSING else sorted(words), "exact": exact}
