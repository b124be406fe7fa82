"""Columns of dates as people write them, read as seconds since 1970. A date with no zone is taken as UTC."""

from contextlib import suppress
from datetime import UTC, datetime

import polars as pl

from gpufleet.formats.limits import LONGEST_VALUE
from gpufleet.formats.table.hints import DAY_FIRST, MONTH_FIRST
from gpufleet.formats.table.reader import Table

_SIGNS = r"\d[-/]\d|\d\.\s?\d+\.\s?\d+ |\d\.\d+\.\d{4}$|^\d{4}\.\d\d?\.\d\d?$|^\d\d\.\d\d\.\d\d$|\dT\d|^(19|20)\d{12}$"
_MONTH_NAME = r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_YEAR_LAST = r"^([0-9]{1,2})[-/.]\s?([0-9]{1,2})[-/.]\s?([0-9]{4}|[0-9]{2})\b"
# Polars reads these quickly, and python-dateutil each distinct date in any other layout.
_ISO = [f"%Y-%m-%d{gap}%H:%M:%S{end}" for end in ("", "Z", "%.f", "%.fZ", "%.f%#z") for gap in " T"]
_COMMON = [*_ISO, "%Y-%m-%d %H:%M", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %H.%M.%S"]
_YEAR_FIRST = {DAY_FIRST: "${3}-${2}-${1}", MONTH_FIRST: "${3}-${1}-${2}"}


def looks_like_dates(text: pl.Series) -> bool:
    """Judged by the first cell that has a digit."""
    given = text.drop_nulls()
    for part in (given.head(100), given):
        if len(first := part.filter(part.str.contains(r"\d")).head(1)):
            return bool(first.str.contains(f"{_SIGNS}|{_MONTH_NAME}")[0])
    return False


def dates(table: Table, text: pl.Series) -> pl.Series:
    """`text` is a column of the table, with null for any word that means no date."""
    values = _by_polars(text, _ISO)
    if values.null_count() > text.null_count():
        plain = _year_first(table, text)
        values = _by_polars(plain, _COMMON)
        rest, found = plain.filter(values.is_null()).drop_nulls().unique(maintain_order=True), dict[str, float]()
        with suppress(ValueError, ArithmeticError):  # the first date that cannot be read is refused below
            found.update((date, _by_dateutil(date)) for date in rest)
        values = values.fill_null(plain.replace_strict(found, default=None, return_dtype=pl.Float64))
    advice = "Write dates as 2026-09-30 14:05:00, in every row, and any zone as +02:00."
    table.refuse(text.name, values.is_null() & text.is_not_null(), advice)
    return values


def _year_first(table: Table, text: pl.Series) -> pl.Series:
    """Rewrites dates such as 03/09/2026, whose order the libraries would guess row by row."""
    plain = text.str.head(LONGEST_VALUE).str.replace(r"(\d)_(\d)", "${1} ${2}")
    if plain.str.contains(_YEAR_LAST).any():
        year_first = plain.str.replace(_YEAR_LAST, _YEAR_FIRST[_order(table, text)])
        plain = year_first.str.replace(r"^([7-9]\d-\d)", "19${1}").str.replace(r"^(\d\d-\d)", "20${1}")
    # dateutil takes GMT+2 for two hours west, as POSIX does.
    return plain.str.replace(r"^(\d{4})[/.](\d+)[/.]", "${1}-${2}-").str.replace(r"(UTC|GMT)([+-]\d)", "${2}")


def _order(table: Table, text: pl.Series) -> str:
    """Whether the day or the month comes first. Any date of the table may show it."""
    order = (table.hints and table.hints.dates) or _order_shown(text)
    for other in [] if order else table.cells.select(pl.col(pl.String)):
        order = order or (_order_shown(other) if other.str.contains(_YEAR_LAST + "( |$)").any() else None)
    if not order:
        first, second = _leading_numbers(text)
        advice = "The day or the month could come first. Write dates year first, as 2026-09-30."
        table.refuse(text.name, first != second, advice, f"--dates {DAY_FIRST} or --dates {MONTH_FIRST}")
    return order or DAY_FIRST


def _order_shown(text: pl.Series) -> str | None:
    first, second = _leading_numbers(text)
    if (first > 12).any() or text.str.contains(r"^\d\d?\.\s?\d\d?\.\s?\d{4}|^\d\d?\.\d\d?\.\d\d( |$)").any():
        return DAY_FIRST  # nobody writes the month first with dots
    return MONTH_FIRST if (second > 12).any() else None


def _leading_numbers(text: pl.Series) -> list[pl.Series]:
    return list(text.str.extract_groups(_YEAR_LAST).struct.unnest().cast(pl.Int64))[:2]


def _by_polars(text: pl.Series, layouts: list[str]) -> pl.Series:
    """Tries each layout on the first unread date before it tries it on all."""
    values = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    while values.null_count() > text.null_count():
        first = text.slice((values.is_null() & text.is_not_null()).arg_max() or 0, 1)
        layout = next((layout for layout in layouts if not _seconds(first, layout).null_count()), None)
        if layout is None:
            break
        values, layouts = values.fill_null(_seconds(text, layout)), [each for each in layouts if each != layout]
    return values


def _seconds(text: pl.Series, layout: str) -> pl.Series:
    seconds = text.str.to_datetime(layout, time_unit="us", strict=False, cache=False).dt.epoch("us") / 1e6
    return seconds.set((seconds < 0).fill_null(False), None)  # a year of two digits, read as if it had four


def _by_dateutil(text: str) -> float:
    from dateutil.parser import parse

    # It takes any part that the text lacks from the default, so two defaults show an incomplete date.
    one, other = (parse(text, default=datetime(n, n, n), tzinfos=_zone) for n in (1, 3))
    if one != other:
        raise ValueError(text)
    return one.replace(tzinfo=one.tzinfo or UTC).timestamp()


def _zone(name: str | None, offset: int | None) -> int:
    if name and offset is None:  # CST and IST each name several zones
        raise ValueError(name)
    return offset or 0
