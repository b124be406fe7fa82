"""Finds the rows that people add around a table's data: units under the header, and totals."""

import math
import re
from contextlib import suppress

import polars as pl

from gpufleet.formats.quantities import BYTES_IN, SECONDS_IN, parse_seconds

# A single letter could be data, or another unit: m is also millicores.
_UNITS = {unit for unit in (*SECONDS_IN, *BYTES_IN) if len(unit) > 1} | {"s", "h", "d", "%"}
_NO_UNIT = re.compile(
    r"[-\u2013\u2014#]|n/?a|none|id|name|text|string|count|number|units?|gpus?|cards?|v?cpus?|cores?|nodes?"
    r"|(usd|eur|\$)(/h(ou)?r?)?|date|time|datetime|timestamp|utc|iso ?8601|[ymd]{2,4}[-/.][-/. :ymdhst]+|(d-)?hh?:mm:ss"
)
_TOTAL = r"(?i)^(grand |sub-? ?)?(totals?|sum|summe|gesamt):?$"
_ROWS_AT_EACH_END = 5


def units_in_first_row(cells: pl.DataFrame) -> dict[str, str] | None:
    """By column, if the row holds nothing but units and placeholders."""
    if len(cells) < 2:
        return None
    words = {name: text.strip("()[] ").casefold() for name, text in cells.row(0, named=True).items() if text}
    units = {name: word for name, word in words.items() if word in _UNITS}
    if not all(name in units or _NO_UNIT.fullmatch(word) for name, word in words.items()):
        return None
    return units if all(cells[name][1:].str.contains(r"^-?[\d.]").any() is not False for name in units) else None


def totals_rows(cells: pl.DataFrame) -> list[int]:
    """A job or a node may be called total, so a row counts only if its other cells bear the label out."""
    label = pl.coalesce(pl.all()).str.contains(_TOTAL)
    ends = pl.concat([cells.head(_ROWS_AT_EACH_END), cells.tail(_ROWS_AT_EACH_END)])
    if not ends.select(label.any()).item():  # a table with subtotals ends with a total too
        return []
    is_labelled = cells.select(label).to_series()
    data, rows, start = cells.filter(~is_labelled), [], 0
    for row in is_labelled.arg_true():
        if len(data) and (_sums_up(cells.row(row), data) or _sums_up(cells.row(row), cells[start:row])):
            rows.append(row)
        start = row + 1
    return rows


def _sums_up(row: tuple[str | None, ...], data: pl.DataFrame) -> bool:
    """Whether the label stands in a column of numbers or dates, or most cells are the sums of their columns."""
    (_, labelled), *others = [(text, column) for text, column in zip(row, data, strict=True) if text]
    if len(labelled) and labelled.str.contains(r"^\d").fill_null(False).all():
        return True
    return 2 * sum(_is_sum(text, column) for text, column in others) > len(others)


def _is_sum(text: str, column: pl.Series) -> bool:
    counts = column.drop_nulls().alias("text").value_counts().rows()
    for mark in ".,":
        with suppress(ValueError):
            if math.isclose(sum(parse_seconds(cell, mark) * n for cell, n in counts), parse_seconds(text, mark)):
                return True
    return False
