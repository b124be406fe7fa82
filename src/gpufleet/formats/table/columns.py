"""Turns a table's text columns into values. Polars reads the plain spellings, and Python each distinct other one.

A column that an importer has already made numbers of is only checked.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import polars as pl

from gpufleet.formats.quantities import (
    BYTES_IN,
    DECIMAL_OPTION,
    SECONDS_IN,
    AmbiguousError,
    decimal_mark_of,
    parse_bytes,
    parse_number,
    parse_seconds,
)
from gpufleet.formats.table.dates import dates, looks_like_dates
from gpufleet.formats.table.hints import DECIMAL_MARKS
from gpufleet.formats.table.reader import Table
from gpufleet.model.units import DAY

_ABSENT = ["none", "null", "n/a", "na", "#n/a", "-", "unknown", "unlimited", "nat", "\\n"]
_TRUTH = dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], True) | dict.fromkeys(
    ["0", "0.0", "false", "f", "no", "n"], False
)
_LARGEST = 1e15  # beyond this, whole seconds and thousandths of a GPU are no longer exact
_MOST_BYTES = 2**60
_LATEST_SECONDS = 1e11  # the year 5138


def numbers(table: Table, column: str, signed: bool = False) -> pl.Series:
    return _convert(table, column, parse_number, signed)


def whole_numbers(table: Table, column: str, signed: bool = False) -> pl.Series:
    values = numbers(table, column, signed)
    table.refuse(column, values != values.round(), "Write a whole number.")
    return values.cast(pl.Int64)


def seconds(table: Table, column: str) -> pl.Series:
    unit = SECONDS_IN.get(table.units.get(column, ""))
    values = _convert(table, column, partial(parse_seconds, unit=unit), scale=unit or 1)
    # Hours or days with fifteen digits are meant to be whole seconds.
    return values if unit is None else values.round(3 if unit > 1 else 6)


def sizes(table: Table, column: str) -> pl.Series:
    """In bytes."""
    unit = BYTES_IN.get(table.units.get(column, ""))
    return _convert(table, column, partial(parse_bytes, unit=unit), scale=unit, largest=_MOST_BYTES)


def flags(table: Table, column: str) -> pl.Series:
    return flags_or(table, column) == "true"


def flags_or(table: Table, column: str, *words: str) -> pl.Series:
    """`true`, `false` or one of these words."""
    meanings = {word: str(truth).lower() for word, truth in _TRUTH.items()} | {word: word for word in words}
    advice = "Write true or false." + "".join(f" It may also be {word}." for word in words)
    return _looked_up(table, column, meanings, str.casefold, advice)


def choices(table: Table, column: str, meanings: Mapping[str, str]) -> pl.Series:
    """`meanings` maps each spelling, in lower case and with nothing but its letters and digits, to a value."""
    known = ", ".join(dict.fromkeys(filter(None, meanings.values())))
    advice = f"Leave it blank, or write one of: {known}."
    return _looked_up(table, column, meanings, lambda text: "".join(filter(str.isalnum, text.casefold())), advice)


def _looked_up(
    table: Table, column: str, meanings: Mapping[str, str], plain: Callable[[str], str], advice: str
) -> pl.Series:
    def look_up(text: str) -> str | None:
        if text.casefold() not in _ABSENT and plain(text) not in meanings:
            raise ValueError(advice)
        return meanings.get(plain(text))

    return distinct(table, column, look_up, pl.String())


def distinct(table: Table, column: str, parse: Callable[[str], object], kind: pl.DataType) -> pl.Series:
    """`parse` is called once for each distinct text, and its `ValueError` is advice."""
    text = table.cells[column]
    return _parsed(table, text, text, parse, kind)


def _parsed(
    table: Table, text: pl.Series, some: pl.Series, parse: Callable[[str], object], kind: pl.DataType
) -> pl.Series:
    """Null but for the rows of `text` that are spelt like one of `some`."""
    spellings, values = some.drop_nulls().unique(maintain_order=True), []
    for spelling in spellings:
        try:
            values.append(parse(spelling))
        except ValueError as advice:
            table.refuse(
                text.name, text == spelling, str(advice), advice.option if isinstance(advice, AmbiguousError) else ""
            )
    positions = text.cast(pl.Enum(spellings), strict=False).to_physical()
    return pl.Series(text.name, values, kind).gather(positions)


def shares(table: Table, column: str) -> pl.Series:
    """Between 0 and 1, also from percentages."""
    text = table.cells[column]
    bare = replace(table, cells=table.cells.with_columns(text.str.replace(r"\s*%$", "")))
    is_percent = text.str.ends_with("%") | (table.units.get(column) == "%")
    values = numbers(bare, column) / is_percent.cast(pl.Int64).replace_strict({0: 1, 1: 100}, default=1)
    table.refuse(column, values > 1, "Write a share between 0 and 1, or a percentage such as 35%.")
    return values


def moments(table: Table, column: str) -> pl.Series:
    """Seconds as given, or dates as seconds since 1970. A date with no zone is taken as UTC."""
    text = table.cells[column]
    if text.dtype == pl.String and column not in table.units and looks_like_dates(text):
        return dates(table, present(text))
    values = seconds(table, column)
    advice = "That is too large for seconds. Convert it to seconds or a date."
    table.refuse(column, values > _LATEST_SECONDS, advice, "--unit {column}=ms")
    if text.dtype == pl.String and column not in table.units and _are_day_numbers(values):
        advice = "These look like a spreadsheet's day numbers. Format the column as dates and save again."
        table.fail(column, 0, advice, "--unit {column}=days")
    return values


def _are_day_numbers(values: pl.Series) -> bool:
    """A spreadsheet counts days from 1900, so whole seconds show up as long fractions between 2000 and 2100."""
    as_seconds = values * DAY
    return bool(
        values.is_between(36526, 73051).all()
        and ((as_seconds - as_seconds.round()).abs() < 0.01).all()
        and (values != values.round(4)).any()
    )


def present(text: pl.Series) -> pl.Series:
    """Null where a cell has a word for no value, such as `n/a`."""
    short = text.filter(text.str.len_bytes() <= max(map(len, _ABSENT))).unique()
    absent = short.filter(short.str.to_lowercase().is_in(_ABSENT))
    return text.replace(absent, None) if len(absent) else text


def _convert(
    table: Table,
    column: str,
    parse: Callable[[str, str], float],
    signed: bool = False,
    scale: float | None = 1,
    largest: float = _LARGEST,
) -> pl.Series:
    """A bare number is multiplied by `scale`. With none, even those are left to `parse`."""
    text = table.cells[column]
    values = text.cast(pl.Float64, strict=False) * (scale or 1)
    stated = DECIMAL_MARKS.get(table.hints.decimal or "", "") if table.hints else ""
    unusual = not scale or table.decimal_comma or stated == "," or values.null_count() > text.null_count()
    if unusual and text.dtype == pl.String:
        text = present(text)
        mark = stated or _decimal_mark(table, text)
        # Where commas mark decimals, 1.234 is over a thousand, so Polars's reading of it cannot stand.
        others = values.is_null() | (not scale) | (text.str.contains(".", literal=True) & (mark == ","))
        parsed = _parsed(table, text, text.filter(others), lambda spelling: parse(spelling, mark), pl.Float64())
        values = parsed.fill_null(values)
    table.refuse(column, ~values.is_finite(), "Write a finite number.")
    table.refuse(column, values.abs() > largest, "That is too large. Check its unit.")
    if not signed:
        table.refuse(column, values < 0, "It cannot be negative.")
    return values


def _decimal_mark(table: Table, text: pl.Series) -> str:
    """The mark that a number of this column proves, or of another column of numbers; else the delimiter's hint."""
    if not text.str.contains(r"\d[.,]\d").any():
        return ""
    others = (other for other in table.cells.select(pl.col(pl.String)) if other.str.contains(r"^-?[\d\s.,]+$").all())
    for column in chain([text], others):
        for spelling in column.filter(column.str.contains(r"^[\d\s.,]*[.,]\d*$")).unique(maintain_order=True):
            if (mark := decimal_mark_of(spelling)) and (column is text or spelling.count(mark) == 1):
                return mark
    if table.decimal_comma:
        advice = "The point could mark decimals or thousands. Write it as 1234 or 1,234."
        table.refuse(text.name, text.str.contains(r"^[1-9]\d{0,2}\.\d{3}$"), advice, DECIMAL_OPTION)
    return "," if table.decimal_comma and text.str.contains(",", literal=True).any() else ""
