"""Adds records up, by group and for a period."""

from datetime import datetime
from typing import Any

import polars as pl

from gpufleet.model.dates import is_date
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.units import HOUR
from gpufleet.study.usage.query import Query, next_month
from gpufleet.study.usage.records import Records

VERSION = 1
_MOST_MONTHS = 1200
_DECIMALS = 6
_NO_DATES = "The source counts seconds and has no dates"


def summary_of(records: Records, query: Query) -> dict[str, Any]:
    """What docs/usage.md describes as the JSON."""
    spans, notes = records.spans, list(records.notes)
    first, last = spans.select(pl.min("start"), pl.max("end")).row(0)
    dated = spans.is_empty() or is_date(first)
    if not dated and (query.since or query.until):
        raise InputError(f"{_NO_DATES}, so it has no such period. Give --time-zero, with the date of its time 0.")
    if not dated and "month" in query.by:
        notes.append(f"{_NO_DATES}, so its months are unknown. Give --time-zero, with the date of its time 0.")
    for column, names in (("team", query.teams), ("user", query.users)):
        if names:
            known = spans[column].unique().sort().to_list()
            notes += [
                f"No job has the {column} '{name}'. {suggest(name, known[:50])}" for name in names if name not in known
            ]
            spans = spans.filter(pl.col(column).is_in(names))
    parts = _by_month(_within(spans, query), query, dated)
    hours = parts["gpu_hours"].sum()
    if 0 < (unpriced := parts.filter(pl.col("cost").is_null())["gpu_hours"].sum()) < hours:
        notes.append(f"GPU-hours whose GPUs have no price, so that their cost is unknown: {unpriced:,.1f}.")
    since, until = query.since or first, query.until or last
    if since and until and until < since:  # the one end that was given is beyond all the jobs
        since, until = query.since, query.until
    return {
        "version": VERSION,
        "source": records.source,
        "by": list(query.by),
        "timezone": str(query.zone),
        "since": _written(since, query) if dated and since else None,
        "until": _written(until, query) if dated and until else None,
        "currency": records.currency,
        "total": parts.select(_figures(float(hours))).row(0, named=True),
        "rows": _rows(parts, query.by, float(hours)),
        "months": _rows(parts, ("month",), float(hours)) if dated else [],
        "notes": notes,
    }


def _within(spans: pl.DataFrame, query: Query) -> pl.DataFrame:
    """With `from` and `to`, the part of each span that is in the period."""
    start, end = pl.col("start"), pl.col("end")
    if query.since is not None:
        spans = spans.filter((end > query.since) | (start >= query.since))
    if query.until is not None:
        spans = spans.filter(start < query.until)
    return spans.with_columns(**{"from": start.clip(query.since), "to": end.clip(None, query.until)})


def _by_month(spans: pl.DataFrame, query: Query, dated: bool) -> pl.DataFrame:
    """A row for each month of each span, with its share of the figures."""
    since, to = pl.col("from"), pl.col("to")
    if dated and len(spans):
        earliest, latest = spans.select(since.min(), to.max()).row(0)
        months = _months(earliest, latest, query)
        starts = pl.lit(months["month_start"])
        first = starts.search_sorted(since, "right").cast(pl.Int64) - 1
        after_last = pl.max_horizontal(first + 1, starts.search_sorted(to, "left").cast(pl.Int64))
        spans = (
            spans.with_columns(number=pl.int_ranges(first, after_last))
            .explode("number")
            .join(months, "number", maintain_order="left")
            .with_columns(since.clip(pl.col("month_start")), to.clip(None, pl.col("month_end")))
        )
    else:
        spans = spans.with_columns(month=pl.lit(None, pl.String))
    hours, begins, ends = (to - since) / HOUR, since == pl.col("start"), to == pl.col("end")
    return spans.with_columns(
        gpu_hours=pl.col("gpus") * hours,
        cost=pl.col("hourly") * hours + pl.col("fee") * begins,
        wait=pl.when(begins).then("wait"),
        lost=pl.col("lost") * ends,
    )


def _months(first: float, last: float, query: Query) -> pl.DataFrame:
    day = datetime.fromtimestamp(first, query.zone).replace(day=1, hour=0, minute=0, second=0, microsecond=0, fold=0)
    rows: list[tuple[int, str, float, float]] = []
    while day.timestamp() <= last:
        if len(rows) == _MOST_MONTHS:
            raise InputError("The jobs span over 100 years. Check their times, or give --since and --until.")
        rows.append((len(rows), f"{day:%Y-%m}", day.timestamp(), (day := next_month(day)).timestamp()))
    return pl.DataFrame(rows, ["number", "month", "month_start", "month_end"], orient="row")


def _figures(all_hours: float) -> list[pl.Expr]:
    """A sum is unknown if any part of it is. Waits are over the jobs that have one."""

    def total(values: pl.Expr) -> pl.Expr:
        return pl.when(values.is_not_null().all()).then(values.sum())

    rented, waits = pl.col("rented"), pl.col("wait").drop_nulls()
    figures = {
        "gpu_hours": pl.sum("gpu_hours"),
        "share": pl.sum("gpu_hours") / all_hours if all_hours else pl.lit(None, pl.Float64),
        "mean_wait": waits.mean(),
        "p90_wait": waits.quantile(0.9, "equiprobable"),
        "lost_gpu_hours": total(pl.col("lost")),
        "cloud_gpu_hours": total(pl.col("gpu_hours") * rented),
        "cloud_cost": total(pl.when(~rented).then(0.0).when(rented).then("cost")),
        "cost": total(pl.col("cost")),
    }
    jobs = pl.col("job").drop_nulls().n_unique().alias("jobs")
    return [jobs, *(figure.round(_DECIMALS).alias(name) for name, figure in figures.items())]


def _rows(parts: pl.DataFrame, by: tuple[str, ...], all_hours: float) -> list[dict[str, Any]]:
    """Months are in order, and each other group has the largest first."""
    rows = parts.group_by(by).agg(_figures(all_hours))
    order = []
    for depth, group in enumerate(by, 1):
        if group != "month":
            order.append(-pl.sum("gpu_hours").over(by[:depth]).round(_DECIMALS))
        order.append(pl.col(group))
    name = pl.concat_str([pl.col(group).fill_null("unknown") for group in by], separator=" / ")
    return rows.sort(order).select(name.alias("name"), pl.all()).to_dicts()


def _written(time: float, query: Query) -> str | None:
    return datetime.fromtimestamp(time, query.zone).isoformat(timespec="seconds") if is_date(time) else None
