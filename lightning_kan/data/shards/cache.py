"""Converts a table that is too large for memory, once, into the user's cache folder."""

import hashlib
import logging
import os
from pathlib import Path

from lightning_kan.data.choices import Choices
from lightning_kan.data.columns import find_column
from lightning_kan.data.features import OneHot
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.readers import Source
from lightning_kan.data.shards.convert import chosen_kinds, locked, write_shards
from lightning_kan.data.shards.format import FORMAT, MANIFEST, Manifest

log = logging.getLogger(__name__)


def cached_shards(source: Source, choices: Choices, fitted: Preprocessing | None, *, labels_apart: bool) -> Path:
    """Returns a folder of shards that hold the source's files as they are now."""
    first = next(source.chunks())
    table = fitted.align(first) if fitted else first
    kinds = chosen_kinds(table, choices.text_columns, choices.ignore_columns, choices.id_column)
    if fitted is not None:
        used = {table.find(feature.column): feature for feature in fitted.features}
        labels = [] if choices.target is None or labels_apart else table.select(choices.target, "target")
        others = [fitted.weight_column, fitted.split and fitted.split.column, *fitted.target_names]
        asked = [
            find_column(table, choices.split_column, None, "split_column"),
            find_column(table, choices.weight_column, None, "sample_weight"),
        ]
        needed = {*used, *labels, *asked, *(table.find(name) for name in others if name)}
        ids = {name for name, kind in kinds.items() if kind == "id"} | {table.find(fitted.id_column or "")}
        kinds = {name: "id" if name in ids else "omitted" for name in table.names if name not in needed}
        kinds |= {name: "text" for name, feature in used.items() if name and isinstance(feature, OneHot)}
    by_position = [kinds.get(name) for name in table.names]

    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-kan"
    stem = _digest(FORMAT, states, first.names, first.options)
    # A resumed fit, or a test of its own table, finds the fit's shards although it is not given the same options.
    for manifest in sorted(home.glob(f"{stem}-*/{MANIFEST}")) if fitted else ():
        if all(map(_serves, (column.kind for column in Manifest.read(manifest.parent).columns), by_position)):
            return manifest.parent
    folder = home / f"{stem}-{_digest(by_position, choices.max_categories)}"
    with locked(folder):
        if not (folder / MANIFEST).exists():
            log.warning("%s is converted once to shards in %s, which may be deleted later", source.origin, folder)
            write_shards(source, folder, "float32", lambda _: by_position, choices.max_categories)
    return folder


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def _serves(stored: str, wanted: str | None) -> bool:
    return wanted in (stored, "omitted") or (wanted is None and stored not in ("id", "omitted"))
