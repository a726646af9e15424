"""Files, frames and arrays as tables: whole, or a chunk of rows at a time."""

from lightning_kan.data.io.sources import Source, names_files, open_labels, open_rows, open_source

__all__ = ["Source", "names_files", "open_labels", "open_rows", "open_source"]
