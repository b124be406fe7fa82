"""`usage` of a trace or a replay."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike as OsPath
from pathlib import Path
from typing import Any

import polars as pl

from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet.gpu_prices import prices_given
from gpufleet.formats.run import Run, read_run
from gpufleet.model.dates import is_date
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import DEFAULT_CURRENCY
from gpufleet.study.inputs import FleetLike, TraceLike, as_fleet, as_trace
from gpufleet.study.usage.files import save_usage, usage_output
from gpufleet.study.usage.prices import PriceList
from gpufleet.study.usage.query import Moment, Names, query_of, time_of
from gpufleet.study.usage.records import of_replay, of_trace
from gpufleet.study.usage.totals import summary_of


def usage(
    source: TraceLike | Run,
    by: Names = "team",
    *,
    since: Moment = None,
    until: Moment = None,
    timezone: str = "UTC",
    teams: Names = (),
    users: Names = (),
    fleet: FleetLike | None = None,
    prices: Mapping[str, float | str] | float | str | None = None,
    time_zero: Moment = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """GPU-hours, waits, lost work and cost of a trace as it was recorded, or of a replay or its folder.

    `by` has any of team, user, cluster and month. `prices` are for a GPU-hour of owned GPUs, by type, in place of the
    `gpu_prices` of the fleet. `time_zero` dates a source that counts seconds. With `out`, write `usage.json`,
    `usage.csv` and `usage.html` to that folder. `Client.usage` asks a service.
    """
    query = query_of(by, since, until, timezone, teams, users)
    zero, given = time_of("--time-zero", time_zero, query.zone), prices_given(prices)
    if isinstance(source, str | OsPath) and is_run_folder(Path(source)):
        source = read_run(source)
    hardware = as_fleet(fleet) if fleet else source.fleet if isinstance(source, Run) else None
    price_list = PriceList(given or (hardware.gpu_prices if hardware else ()))
    currency, inputs = (hardware.currency, [*hardware.files]) if hardware else (DEFAULT_CURRENCY, [])
    if isinstance(source, Run):
        if currency != source.fleet.currency and len(source.rentals):
            raise InputError(f"The replay was billed in {source.fleet.currency}. Give a --fleet with that currency.")
        records = of_replay(source, price_list, currency)
    else:
        trace = as_trace(source)
        records, inputs = of_trace(trace, hardware, price_list, currency), [*inputs, *map(str, trace.files)]
    if given:  # a fleet file's names were checked against its GPUs
        records = replace(records, notes=records.notes + price_list.notes_on_unused())
    if zero:
        if is_date(records.spans.select(pl.min("start")).item() or 0.0):
            raise InputError("--time-zero is for a source that counts seconds, and this one has dates. Leave it out.")
        records = replace(records, spans=records.spans.with_columns(pl.col("start", "end") + zero))
    output = None if out is None else usage_output(out, inputs)
    summary = summary_of(records, query)
    if output:
        save_usage(summary, output)
    return summary


def is_run_folder(path: Path) -> bool:
    return (path / "summary.json").is_file() or (path / "comparison.json").is_file()
