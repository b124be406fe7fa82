"""Rows and columns of text, before the columns have meanings."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

from gpufleet.formats.limits import MOST_CELLS, MOST_COLUMNS, MOST_ROWS
from gpufleet.model.errors import InputError

HEADER_WITHIN_ROWS = 100


class Grid(NamedTuple):
    """`cells` has a column for each name of `header`, and `lines` has each row's line number."""

    header: Sequence[str]
    cells: pl.DataFrame
    lines: pl.Series
    decimal_comma: bool = False


def grid_of(header: Sequence[str], rows: Sequence[Sequence[str | None]], lines: Sequence[int]) -> Grid:
    cells = pl.DataFrame(rows, text_schema(len(header)), orient="row")
    return Grid(header, cells, pl.Series(lines, dtype=pl.Int64))


def text_schema(width: int) -> dict[str, type[pl.String]]:
    return {str(index): pl.String for index in range(width)}


def check_size(path: Path, rows: int, columns: int) -> None:
    for count, most, what in (
        (rows, MOST_ROWS, "rows"),
        (columns, MOST_COLUMNS, "columns"),
        (rows * columns, MOST_CELLS, "cells"),
    ):
        if count > most:
            raise InputError(f"{path}: a table can have at most {most:,} {what}. Export a part of it.")


@lru_cache(maxsize=512)  # the search for a header asks about every cell of the first rows
def normalise(name: str) -> str:
    """`Submit Time`, `submitTime` and `Submit time (s)` all become `submit_time`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name.strip())
    plain = re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")
    return re.sub(r"(_in)?_(s|secs?|seconds)$", "", plain)


class Vocabulary:
    """The column names that a reader knows. It finds them with or without the breaks between their words."""

    def __init__(self, known: Collection[str]) -> None:
        self._known = {*known}
        self._unbroken = {name.replace("_", ""): name for name in sorted(known)}

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def name_of(self, heading: str) -> str:
        name = normalise(heading)
        return name if name in self._known else self._unbroken.get(name.replace("_", ""), name)

    def score(self, headings: Iterable[str]) -> int:
        """How like a header a row is."""
        return len(self._known.intersection(map(self.name_of, headings)))
