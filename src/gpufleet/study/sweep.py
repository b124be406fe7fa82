"""Replay every combination of policies, settings, loads and seeds, into one table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import polars as pl

from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output
from gpufleet.formats.run import Summary
from gpufleet.formats.table import write_table
from gpufleet.formats.trace import Trace
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.policy import registry
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options
from gpufleet.replay.replay import FIGURES
from gpufleet.study.inputs import FleetLike, Settings, TraceLike, as_fleet, as_recipes, as_trace, input_files, listed
from gpufleet.study.inspect import inspect
from gpufleet.study.repeats import repetitions
from gpufleet.study.runner import open_runner
from gpufleet.study.runner.replays import ReplayCase
from gpufleet.study.runner.resume_log import ResumeLog

_MOST_REPLAYS = 100_000
_FIGURES = [key for key in FIGURES if key != "replay_cpu_seconds"]  # which would differ from run to run


def sweep(
    trace: TraceLike,
    fleet: FleetLike,
    policies: Sequence[PathLike] = ("auto",),
    *,
    vary: Mapping[str, Sequence[object]] | None = None,
    repeats: int | None = None,
    settings: Settings | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    dask: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> pl.DataFrame:
    """A row for each replay. `vary` gives the values to try of options, settings, `load` and `fleet`.

    With `out` the table is written there, and a sweep that was interrupted goes on where it stopped.
    """
    varied = {_option(key) or key: listed(values) for key, values in (vary or {}).items()}
    if empty := [key for key, values in varied.items() if not values or "" in values]:
        raise InputError(f"--vary {empty[0]} lacks a value. Write it as in {empty[0]}=1,2.")
    if "load" in varied and ("compress" in varied or options.get("compress", 1) != 1):
        raise InputError("A load is reached by compressing time, so give either load or compress.")
    if not 0 < (count := math.prod(map(len, [listed(policies), *varied.values()])) * (repeats or 1)) <= _MOST_REPLAYS:
        raise InputError(f"That is {count:,} replays, and a sweep has 1 to {_MOST_REPLAYS:,}. Vary something else.")
    jobs, fleets = as_trace(trace), {name: as_fleet(name) for name in varied.get("fleet", [fleet])}
    points = [dict(zip(varied, values, strict=True)) for values in product(*varied.values())]
    rows = {
        repr(labels): (labels, case)
        for point in points
        for labels, case in _cases(jobs, fleets[point.get("fleet", fleet)], policies, point, settings, options, repeats)
    }
    cases = [case for _, case in rows.values()]
    inputs = {file for case in cases for file in input_files(jobs, case.fleet, listed(policies), case.options)}
    output = None if out is None else Output(out, ["sweep.csv"], inputs)
    resume_log = ResumeLog(jobs, output.folder if output else None)
    with open_runner(jobs, workers, dask) as runner:
        summaries = resume_log.summaries(runner, cases, progress)
    records = [labels | _figures(each) for (labels, _), each in zip(rows.values(), summaries, strict=True)]
    table = pl.DataFrame(records, infer_schema_length=None, strict=False)
    if output:
        with output.writing() as scratch:
            write_table(table, scratch / "sweep.csv")
        resume_log.discard()
    return table


def _option(key: str) -> str:
    name = key.removeprefix("--").replace("-", "_")
    return name if name in Options.model_fields else ""


def _cases(
    trace: Trace,
    fleet: Fleet,
    policies: Sequence[PathLike],
    point: dict[str, Any],
    settings: Settings | None,
    options: dict[str, Any],
    repeats: int | None,
) -> Iterator[tuple[dict[str, Any], ReplayCase]]:
    """A policy that lacks a setting has a blank for it, and so is replayed once for all its values."""
    changed = {key: value for key, value in point.items() if not _option(key) and key not in ("load", "fleet")}
    options = options | {key: value for key, value in point.items() if _option(key)}
    labels = {"fleet": str(point["fleet"])} if "fleet" in point else {}
    if "load" in point:
        options["compress"], load = _compression(trace, fleet, point["load"], options.get("routing", "any"))
        labels |= {"load": load}
    for recipe, how in product(
        as_recipes(listed(policies), {**(settings or {}), **changed}), repetitions(options, repeats)
    ):
        stages, used = registry.describe(recipe), how.model_dump(mode="json")
        row = {"policy": recipe.name, **labels, **{key: _cell(used[key]) for key in point if _option(key)}}
        for key in changed:
            step, _, name = key.partition(".")
            row[key] = _cell(stages[step].get(name or "use"))
        yield (
            row | {"seed": how.seed, "clairvoyant": how.clairvoyant or recipe.clairvoyant},
            ReplayCase(fleet, recipe, how),
        )


def _compression(trace: Trace, fleet: Fleet, asked: Any, routing: str) -> tuple[float, Any]:
    try:
        load = float(asked)
    except (TypeError, ValueError):
        load = 0.0
    if not 0 < load <= 1000:
        raise InputError(
            f"--vary load cannot be '{asked}'. Give GPU time asked for over GPU time on offer, such as 0.9."
        )
    if not (present := inspect(trace, fleet, routing=routing)["total"]["load"]):
        raise InputError("The trace has no load to vary: its jobs need no GPU, or all come at once. Leave load out.")
    return load / present, load


def _cell(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _figures(summary: Summary) -> dict[str, Any]:
    return dict(summary["jobs"]) | {key: summary[key] for key in (*_FIGURES, "currency")}
