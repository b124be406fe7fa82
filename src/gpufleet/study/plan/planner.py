"""The fewest nodes that meet a delay goal under each policy, and the cheapest mix of owned and rented GPUs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Any

import polars as pl

from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.formats.limits import MOST_NODES
from gpufleet.formats.output import Output, write_json
from gpufleet.formats.run import VERSION
from gpufleet.formats.trace import Trace
from gpufleet.model.cloud import BUDGET_TOLERANCE
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.policy.presets import NONE
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options
from gpufleet.report.planning import render_plan
from gpufleet.study.inputs import (
    FleetLike,
    Settings,
    TraceLike,
    as_fleet,
    as_recipes,
    as_trace,
    check_names,
    input_files,
    listed,
)
from gpufleet.study.inspect import inspect
from gpufleet.study.plan.goals import HIGH_END, LOW_END, Goals
from gpufleet.study.plan.resize import resized, size_of
from gpufleet.study.plan.search import CheapestMixSearch, FewestNodesSearch, Search
from gpufleet.study.repeats import interval, interval_rank, medians, repetitions
from gpufleet.study.runner import Runner
from gpufleet.study.runner.replays import runner_for
from gpufleet.study.runner.resume_log import ResumeLog

_MONTH = 30 * DAY
_FIRST_LOAD, _MOST_GROWN = 0.8, 16  # the search begins at no higher load, and gives up at so many times that size
_USUAL_ROUNDS = 10


def plan(
    trace: TraceLike,
    fleet: FleetLike,
    goal: Mapping[str, float | str],
    policies: Sequence[PathLike] = ("fifo", "easy", "auto"),
    *,
    growth: Sequence[float] = (),
    gpu_price: float | None = None,
    repeats: int | None = 5,
    settings: Settings | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    dask: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns what `plan.json` holds. `growth` has further multiples of today's demand to plan for.

    With `gpu_price`, what an owned GPU costs an hour, policies that rent also get their cheapest mix.
    """
    goals, how, recipes = Goals.of(goal), repetitions(options, repeats), as_recipes(listed(policies), settings)
    jobs, given, growths = as_trace(trace), as_fleet(fleet), sorted({1.0, *map(float, listed(growth))})
    check_names(recipes)
    _check(how[0], growths, gpu_price)
    files = ["plan.json", "plan.html", *(f"fleet-for-{recipe.name}.yaml" for recipe in recipes)]
    output = None if out is None else Output(out, files, input_files(jobs, given, listed(policies), how[0]))
    owned = replace(given, clouds=(), spending_cap=None)
    sizes = [search for x in growths for search in _searches(jobs, owned, recipes, how, goals, x)]
    resume_log = ResumeLog(jobs, output.folder if output else None)
    with runner_for(jobs, _USUAL_ROUNDS * len(sizes) * len(how), workers, dask) as runner:
        rounds = count()
        _run(sizes, resume_log, runner, progress, rounds)
        renting = [each for each in sizes if given.clouds and each.recipe.steps["burst"] != NONE]
        mixes = [_mix(each, jobs, given, gpu_price) for each in renting] if gpu_price is not None else []
        _run(mixes, resume_log, runner, progress, rounds)

    warnings = [w for each in sizes for w in each.seen[max(each.seen)][0]["warnings"] if "has no cloud" not in w]
    if given.clouds and gpu_price is None:
        warnings.append("The fleet's clouds are left out. Give --gpu-price to find the cheapest mix with them.")
    found = {
        "version": VERSION,
        "goal": goals.limits,
        "repeats": len(how),
        "confidence": interval_rank(len(how))[1],
        "options": how[0].model_dump(mode="json"),
        "fleet": {"nodes": size_of(given), "gpus": given.gpus},
        "gpu_price": gpu_price,
        "sizes": [_size_found(each, gpu_price) for each in sizes],
        "mixes": [_mix_found(each, jobs) for each in mixes],
        "warnings": list(dict.fromkeys(warnings)),
    }
    if output:
        with output.writing() as scratch:
            write_json(found, scratch / "plan.json")
            (scratch / "plan.html").write_text(render_plan(found), encoding="utf-8")
            for each in sizes:
                if each.growth == 1 and (size := each.answer()):
                    text = fleet_as_yaml(resized(owned, size))
                    (scratch / f"fleet-for-{each.recipe.name}.yaml").write_text(text, encoding="utf-8")
        resume_log.discard()
    return found


def _check(options: Options, growths: list[float], gpu_price: float | None) -> None:
    if options.failures:
        raise InputError("--failures names nodes, which a plan adds and removes. Use --node-mtbf.")
    if wrong := [x for x in growths if not 0.01 <= x <= 100]:
        raise InputError(f"--growth cannot be {wrong[0]:g}. Give a multiple of today's demand, such as 1.5.")
    if gpu_price is not None and not 0 <= gpu_price < math.inf:
        raise InputError(f"--gpu-price cannot be {gpu_price:g}. Give what one owned GPU costs an hour.")


def _searches(
    trace: Trace, fleet: Fleet, recipes: list[Recipe], repeats: list[Options], goals: Goals, growth: float
) -> list[FewestNodesSearch]:
    routing, denser = repeats[0].routing, repeats[0].compress * growth
    load = inspect(trace, fleet, routing=routing)["total"]["load"] or 0.0
    if not (size := size_of(fleet)):
        raise InputError("The fleet has no GPUs, so there is no kind of node to plan with. Add some.")
    # The mean load overstates the need of a trace that is one burst, and understates that of one with long gaps.
    peak = _peak_nodes(trace, fleet.gpus / size, denser)
    start = math.ceil(max(size * growth, min(size * load * denser / _FIRST_LOAD, peak)))
    most = min(max(start * _MOST_GROWN, 2 * peak), MOST_NODES)
    jobs = inspect(trace, resized(fleet, most), routing=routing)["jobs"]
    if not jobs["replayable"]:
        raise InputError("No job of the trace could run on nodes like the fleet's. See why with gpufleet inspect.")
    grown = [each.model_copy(update={"compress": denser}) for each in repeats]
    goals = replace(goals, rejected=jobs["rejected"])
    return [FewestNodesSearch(fleet, recipe, grown, goals, growth, min(start, most), most) for recipe in recipes]


def _peak_nodes(trace: Trace, gpus_a_node: float, compress: float) -> int:
    """The most nodes in use at once, if no job waited and none shared a node."""
    began, nodes = pl.col("submit_time") / compress, (pl.col("gpus") / GPU / gpus_a_node).ceil()
    changes = trace.jobs.drop_nulls("duration").select(
        time=pl.concat([began, began + pl.col("duration")]), nodes=pl.concat([nodes, -nodes])
    )
    return int(changes.sort("time", maintain_order=True).select(pl.col("nodes").cum_sum().max()).item() or 0)


def _mix(alone: FewestNodesSearch, trace: Trace, fleet: Fleet, gpu_price: float) -> CheapestMixSearch:
    """A goal for the mean or the share sets the delay budget."""
    limits, options = alone.goals.limits, alone.repeats[0]
    mean_duration = trace.jobs.select(duration=trace.jobs["duration"].mean()).item() or 1.0
    share = min(limits.get("delay_share", math.inf), limits.get("mean_delay", math.inf) / mean_duration)
    budget = share / BUDGET_TOLERANCE if share < math.inf else options.delay_budget
    repeats = [each.model_copy(update={"delay_budget": budget}) for each in alone.repeats]
    start, gpu_cost = alone.answer() or alone.start, gpu_price * _span(trace, options) / HOUR
    return CheapestMixSearch(fleet, alone.recipe, repeats, alone.goals, alone.growth, start, gpu_cost)


def _span(trace: Trace, options: Options) -> float:
    times = trace.jobs["submit_time"].to_numpy()
    if times.max() == times.min():
        raise InputError(
            "All jobs are submitted at once, so owning and renting cannot be compared. Use a longer trace."
        )
    return float(times.max() - times.min()) / options.compress


def _run(
    searches: Sequence[Search], resume_log: ResumeLog, runner: Runner, progress: Progress | None, rounds: Iterator[int]
) -> None:
    while batch := [(search, size) for search in searches if (size := search.next_size())]:

        def tell(share: float, done: int = next(rounds)) -> None:
            if progress:  # how many rounds there will be is not known
                progress(1 - math.exp(-2 * (done + share) / _USUAL_ROUNDS))

        summaries = iter(
            resume_log.summaries(runner, [case for search, size in batch for case in search.cases(size)], tell)
        )
        for search, size in batch:
            search.seen[size] = [next(summaries) for _ in search.repeats]


def _described(search: Search, size: int | None) -> dict[str, Any]:
    return {
        "policy": search.recipe.name,
        "clairvoyant": search.recipe.clairvoyant or search.repeats[0].clairvoyant,
        "growth": search.growth,
        "nodes": size,
        "gpus": size and search.gpus(size),
    }


def _tried(search: Search, size: int) -> dict[str, Any]:
    repeats, keys = search.seen[size], search.goals.limits
    figures = medians(repeats)
    return {
        "nodes": size,
        "gpus": search.gpus(size),
        "meets_goal": search.goals.met(repeats),
        "rejected": repeats[0]["jobs"]["rejected"],
        **{key: figures.get(key) for key in keys},
        "intervals": {key: figures["intervals"].get(key) for key in keys},
    }


def _size_found(search: FewestNodesSearch, gpu_price: float | None) -> dict[str, Any]:
    found = _described(search, search.answer())
    return found | {
        "gpus_interval": [size and search.gpus(size) for size in map(search.answer, (LOW_END, HIGH_END))],
        "monthly_cost": None if gpu_price is None or not found["gpus"] else found["gpus"] * gpu_price * _MONTH / HOUR,
        "tried": [_tried(search, size) for size in sorted(search.seen)],
    }


def _mix_found(search: CheapestMixSearch, trace: Trace) -> dict[str, Any]:
    months = _span(trace, search.repeats[0]) / _MONTH

    def costs(size: int) -> dict[str, Any]:
        totals = [cost / months for cost in search.costs(size)]
        cloud = median(each["cloud_cost"] for each in search.seen[size]) / months
        return {"monthly_cost": median(totals), "cost_interval": interval(totals), "monthly_cloud_cost": cloud}

    size = search.answer()
    return {
        **_described(search, size),
        **(costs(size) if size else {}),
        "delay_budget": search.repeats[0].delay_budget,
        "tried": [_tried(search, each) | costs(each) for each in sorted(search.seen)],
    }
