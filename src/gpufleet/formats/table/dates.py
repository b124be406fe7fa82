"""Columns of dates as people write them, read as seconds since 1970. A date with no zone is taken as UTC."""

import polars as pl

from gpufleet.formats.limits import LONGEST_VALUE
from gpufleet.formats.table.hints import DAY_FIRST, MONTH_FIRST
from gpufleet.formats.table.reader import Table

_SIGNS = r"\d[-/]\d|\d\.\s?\d+\.\s?\d+ |\d\.\d+\.\d{4}$|^\d{4}\.\d\d?\.\d\d?$|^\d\d\.\d\d\.\d\d$|\dT\d|^(19|20)\d{12}$"
_MONTH_NAME = r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_YEAR_LAST = r"^\d\d?[-/.]\s?\d\d?[-/.]\s?\d"
_USUAL = [f"%Y-%m-%d{gap}%H:%M:%S{end}" for end in ("", "Z", "%.f", "%.fZ", "%.f%#z") for gap in " T"]
_CLOCKS = [" %H:%M:%S", " %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M:%S%.f %#z", " %H:%M", " %H:%M%#z", " %H.%M.%S"]
_CLOCKS += [" %I:%M:%S%.f %p", " %I:%M %p", " %H%M%S", ""]
_UNAMBIGUOUS_DAYS = ["%Y-%m-%d", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%B %d %Y", "%Y%m%d"]
_UNAMBIGUOUS = [day + clock for day in _UNAMBIGUOUS_DAYS for clock in _CLOCKS]
_UNAMBIGUOUS += ["%b %d %H:%M:%S %Y", "%Y%m%d%H%M%S"]
_ORDERS = {DAY_FIRST: "%d-%m", MONTH_FIRST: "%m-%d"}


def looks_like_dates(text: pl.Series) -> bool:
    """Judged by the first cell that has a digit."""
    given = text.drop_nulls()
    for part in (given.head(100), given):
        if len(first := part.filter(part.str.contains(r"\d")).head(1)):
            return bool(first.str.contains(f"{_SIGNS}|{_MONTH_NAME}")[0])
    return False


def dates(table: Table, text: pl.Series) -> pl.Series:
    """`text` is a column of the table, with null for any word that means no date."""
    values = _parse(text, _USUAL)
    if values.null_count() > text.null_count():
        values = _parse(
            _plain(text), _UNAMBIGUOUS if not text.str.contains(_YEAR_LAST).any() else _year_last(table, text)
        )
    advice = "Write dates as 2026-09-30 14:05:00, in every row."
    table.refuse(text.name, values.is_null() & text.is_not_null(), advice)
    return values


def _plain(text: pl.Series) -> pl.Series:
    return (
        text.str.head(LONGEST_VALUE)
        .str.replace(r"(\d)[T_](\d)", "${1} ${2}")
        .str.replace(r"\s*(Z|UTC|GMT)($|( \d{4}$)|([+-]\d))", "${2}")
        .str.replace(r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+", "")
        .str.replace(r"^(\d+)[/.]\s?(\d+)[/.]\s?(\d+)", "${1}-${2}-${3}")
        .str.replace(r"(\d)(st|nd|rd|th)\b", "${1}")
        .str.replace(r"\bSept\b", "Sep")
        .str.replace(r"(:\d\d),(\d)", "${1}.${2}")
        .str.replace_all(r"[,\s]+(at )?", " ")
    )


def _year_last(table: Table, text: pl.Series) -> list[str]:
    """The layouts of a column such as 03/09/2026. Any date of the table may show whether the day comes first."""
    year = "%Y" if text.str.contains(_YEAR_LAST + r"\d{3}").any() else "%y"
    order = (table.hints and table.hints.dates) or _order_shown(text)
    for other in [] if order else table.cells.select(pl.col(pl.String)):
        order = order or (_order_shown(other) if other.str.contains(_YEAR_LAST + r"\d+( |$)").any() else None)
    if not order:
        first, second = _leading_numbers(text)
        advice = "The day or the month could come first. Write dates year first, as 2026-09-30."
        table.refuse(text.name, first != second, advice, f"--dates {DAY_FIRST} or --dates {MONTH_FIRST}")
    return [f"{_ORDERS[order or DAY_FIRST]}-{year}{clock}" for clock in _CLOCKS] + _UNAMBIGUOUS


def _order_shown(text: pl.Series) -> str | None:
    first, second = _leading_numbers(text)
    if (first > 12).any() or text.str.contains(r"^\d\d?\.\s?\d\d?\.\s?\d{4}|^\d\d?\.\d\d?\.\d\d( |$)").any():
        return DAY_FIRST  # nobody writes the month first with dots
    return MONTH_FIRST if (second > 12).any() else None


def _leading_numbers(text: pl.Series) -> list[pl.Series]:
    numbers = text.str.extract_groups(r"^([0-9]{1,2})[-/.]\s?([0-9]{1,2})[-/.]\s?\d\d").struct.unnest()
    return list(numbers.cast(pl.Int64))


def _parse(text: pl.Series, layouts: list[str]) -> pl.Series:
    """Stops at the first date that no layout fits. Each layout is tried on one date before it is tried on all."""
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
