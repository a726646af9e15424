"""Converts any table: one pass surveys its columns, and a second writes them. The cores share a chunk's columns."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_kan._core.ahead import usable_cores
from lightning_kan.data.errors import DataError, Refusals, after_rows
from lightning_kan.data.io import Source
from lightning_kan.data.io.arrays import copy_slab
from lightning_kan.data.io.manifest import Column, Manifest
from lightning_kan.data.io.table import Table
from lightning_kan.data.shards.survey import ColumnSurvey, surveys_for
from lightning_kan.data.shards.writing import Create, Kinds, ShardWriter, laid_out, progress


def write_in_two_passes(
    source: Source, create: Create, dtype: str, kinds: Kinds, max_categories: int, prepare: Callable[[Manifest], None]
) -> Manifest:
    """`prepare` is called once the layout is known, before anything is written."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        manifest, surveys = _survey(source, dtype, kinds, max_categories, pool)
        prepare(manifest)
        _write(source, create, manifest, surveys, pool)
    return manifest


def _survey(
    source: Source, dtype: str, kinds: Kinds, max_categories: int, pool: ThreadPoolExecutor
) -> tuple[Manifest, list[ColumnSurvey]]:
    surveys: list[ColumnSurvey] = []
    rows, refusals, bar = 0, Refusals(), None
    with ExitStack() as stack:
        for chunk in stack.enter_context(closing(source.chunks(usable_cores()))):
            if rows == 0:
                first, surveys = replace(chunk, read=lambda _: None), surveys_for(chunk, kinds, dtype, max_categories)
            refusals.rows_before = rows
            wanted = [pair for pair in zip(chunk.names, surveys, strict=True) if pair[0] not in refusals]
            for name, adding in [(name, pool.submit(survey.add, chunk)) for name, survey in wanted]:
                try:
                    adding.result()
                except DataError as error:
                    refusals.add(name, error)
            rows += chunk.rows
            if bar is not None:
                bar.update(chunk.rows)
            elif not refusals or rows > chunk.rows:  # A mistake in a small table gets its one line and no bar.
                (bar := stack.enter_context(progress("Reading", source.rows))).update(rows)
    surveys, columns = [survey.final for survey in surveys], []
    for name, survey in zip(first.names, surveys, strict=True):
        try:
            columns += [] if name in refusals else [survey.column()]
        except DataError as error:
            refusals.add(name, error)
    refusals.check()
    return laid_out(columns, [survey.is_whole for survey in surveys], first, dtype, rows), surveys


def _write(
    source: Source, create: Create, manifest: Manifest, surveys: list[ColumnSurvey], pool: ThreadPoolExecutor
) -> None:
    with ExitStack() as stack:
        writer, rows = ShardWriter(create, manifest, stack), 0
        for chunk in stack.enter_context(closing(source.chunks(usable_cores()))):
            if (rows := rows + chunk.rows) > manifest.rows:
                break
            with after_rows(rows - chunk.rows):
                records = np.zeros(chunk.rows, manifest.record)
                by_column = np.zeros(records["values"].shape, manifest.dtype, order="F")
                [*pool.map(partial(_fill, chunk, records, by_column), manifest.columns, surveys)]
                copy_slab(records["values"], by_column)
                writer.write(chunk, records)
        writer.finish()
    if rows != manifest.rows:
        raise DataError(f"{source.origin} changed while it was being converted; convert it again")
    for column, survey in zip(manifest.columns, surveys, strict=True):
        column.categories = list(survey.codes)


def _fill(chunk: Table, records: np.ndarray, by_column: np.ndarray, column: Column, survey: ColumnSurvey) -> None:
    if column.kind == "text":
        records["codes"][:, column.start] = survey.encode_text(chunk)
    elif column.wide:
        records["wide"][:, column.span] = survey.read(chunk)
    elif column.offset:
        values = survey.read(chunk)
        if column.is_scaled:
            values = values / np.array(column.scale) - np.divide(column.offset, column.scale)
        by_column[:, column.span] = values
