"""Undoes daylight saving. By default `sacct` prints local time with no zone, which repeats an hour in autumn and skips
one in spring. The records themselves show when: a job's dates then disagree with its `Elapsed`, or run backwards.

A table of times has the columns `MOMENTS`, `elapsed` and `number`, the job's. Each moment is in seconds, as if the
local time were UTC.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from gpufleet.model.units import HOUR

MOMENTS = ["submit", "eligible", "start", "end"]

_SUNDAY, _MONTHS, _HOURS = 6, (3, 4, 9, 10, 11), (2, 3, 1, 4)  # when clocks usually change; the likeliest hour first
_OFF_BY = pl.col("end") - pl.col("start") - pl.col("elapsed")


class ClockChange(NamedTuple):
    """On reaching `at`, the clocks were put an hour back or forward."""

    at: float
    back: bool

    def __str__(self) -> str:
        when = datetime.fromtimestamp(self.at, UTC)
        return f"The clocks went {'back' if self.back else 'forward'} an hour on {when:%Y-%m-%d}, which is allowed for."


def find_changes(times: pl.DataFrame) -> list[ClockChange]:
    """The latest first."""
    return sorted([*_put_back(times), *_put_forward(times)], reverse=True)


def without_changes(times: pl.DataFrame, changes: Sequence[ClockChange]) -> pl.DataFrame:
    """As a clock would have shown them that was never changed."""
    for at, back in changes:
        if back:
            times = _without_repeat(times, at)
        else:
            times = times.with_columns(pl.col(name) - HOUR * (pl.col(name) >= at + HOUR) for name in MOMENTS)
    return times


def _put_back(times: pl.DataFrame) -> Iterator[ClockChange]:
    certain = times.filter((_OFF_BY + HOUR).abs() <= 1).select(before="start", after="end")
    found = [(_usual_hours(low, high) or [high])[0] for low, high in _overlaps(certain, HOUR)]
    # Times that merely run backwards have other causes too, so they count only on a night when clocks change.
    by_number = times.filter(pl.col("number").is_unique()).sort("number")
    backwards = pl.concat(
        [
            times.select(before="submit", after="start"),
            times.select(before="start", after="end"),
            by_number.select(before=pl.col("submit").shift(), after="submit"),
        ]
    ).filter((pl.col("before") - pl.col("after")).is_between(2, HOUR))
    for low, high in _overlaps(backwards, HOUR):
        if all(abs(high - other) > 24 * HOUR for other in found):
            found += [at for at in _usual_hours(low, high) if not _passed_unchanged(times, at - HOUR, at)][:1]
    return (ClockChange(at, True) for at in found)


def _put_forward(times: pl.DataFrame) -> Iterator[ClockChange]:
    """A job may also have been suspended for just an hour, so no other record may contradict it."""
    spanning = times.filter((_OFF_BY - HOUR).abs() <= 1).select(before="start", after="end")
    for low, high in _overlaps(spanning, -HOUR):
        for at in _usual_hours(low, high):
            in_the_gap = pl.any_horizontal(pl.col(MOMENTS).is_between(at, at + HOUR, closed="left"))
            if times.filter(in_the_gap).is_empty() and not _passed_unchanged(times, at, at + HOUR):
                yield ClockChange(at, False)
                break


def _passed_unchanged(times: pl.DataFrame, first: float, last: float) -> bool:
    return not times.filter(_OFF_BY == 0, pl.col("start") < first, pl.col("end") >= last).is_empty()


def _overlaps(pairs: pl.DataFrame, shift: float) -> list[tuple[float, float]]:
    """The bounds of each change. A pair shows one after `before`, and no later than `after` plus `shift`."""
    bounds: list[tuple[float, float]] = []
    for before, after in pairs.sort("after").iter_rows():
        if bounds and before < bounds[-1][1]:
            bounds[-1] = max(before, bounds[-1][0]), bounds[-1][1]
        else:
            bounds.append((before, after + shift))
    return bounds


def _usual_hours(low: float, high: float) -> list[float]:
    hours = range(int(low // HOUR) + 1, int(min(high // HOUR, low // HOUR + 24 * 366)) + 1)
    dates = (datetime.fromtimestamp(hour * HOUR, UTC) for hour in hours)
    usual = [date for date in dates if date.weekday() == _SUNDAY and date.month in _MONTHS and date.hour in _HOURS]
    return [date.timestamp() for date in sorted(usual, key=lambda date: _HOURS.index(date.hour))]


def _without_repeat(times: pl.DataFrame, at: float) -> pl.DataFrame:
    """A time in the hour that came twice is taken to be the first that agrees with the rest of the record."""

    def repeated(name: str) -> pl.Expr:
        return pl.col(name).is_between(at - HOUR, at, closed="left")

    def shifted(name: str, second_time: pl.Expr) -> pl.Expr:
        later = (pl.col(name) >= at) | (repeated(name) & second_time.fill_null(False))
        return pl.col(name) + HOUR * later

    # `Elapsed` may settle the start. The order of the jobs settles the submission, and that the rest.
    times = times.with_row_index("row").with_columns(
        started_first=(_OFF_BY + HOUR).abs() <= 1, started_second=(_OFF_BY.abs() <= 1) & (pl.col("end") >= at)
    )
    submitted_second = _submitted_second(times.filter(repeated("submit")))
    by_start = pl.col("started_second") & repeated("start") & (pl.col("submit") <= pl.col("start"))
    second = pl.col("row").is_in(submitted_second) if submitted_second else by_start
    return (
        times.with_columns(shifted("submit", second & ~(pl.col("started_first") & repeated("start")).fill_null(False)))
        .with_columns(shifted("eligible", pl.col("eligible") < pl.col("submit")))
        .with_columns(
            shifted("start", pl.col("started_second") | (pl.col("start") < pl.max_horizontal("submit", "eligible")))
        )
        .with_columns(shifted("end", pl.col("end") < pl.col("start") + pl.col("elapsed").fill_null(0) - 1))
        .drop("row", "started_first", "started_second")
    )


def _submitted_second(times: pl.DataFrame) -> list[int]:
    """The rows after the step back. sacct lists jobs in order of submission, and Slurm numbers them so."""
    for ordered in (times, times.sort("number", maintain_order=True)):
        steps = [(earlier - later, n) for n, (earlier, later) in enumerate(pairwise(ordered["submit"]), 1)]
        if (back := [step for step in steps if step[0] > 0]) and (len(back) == 1 or ordered is not times):
            return ordered["row"][max(back)[1] :].to_list()
    return []
