"""Replay a trace under several policies, with repeats for intervals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.run import VERSION, Run
from gpufleet.formats.trace import Trace
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.policy import registry
from gpufleet.policy.methods.lhrs.rule import Lhrs
from gpufleet.policy.presets import preset
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options
from gpufleet.report.reality import against_reality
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
from gpufleet.study.repeats import interval_rank, medians, repetitions
from gpufleet.study.runner import open_runner
from gpufleet.study.runner.replays import ReplayCase, replayed, run_of
from gpufleet.study.saving import comparison_output, save_comparison

_WAIT_FACTORS = (0.25, 0.5, 2.0, 4.0)
_ON_THE_CURVE = ("delay_share", "cloud_cost", "cloud_gpu_hours")


@dataclass(frozen=True, eq=False)
class Comparison:
    """`summary` is `comparison.json`. `runs` has, for each policy, the repeat whose mean delay is the median."""

    summary: dict[str, Any]
    runs: dict[str, Run]


def compare(
    trace: TraceLike,
    fleet: FleetLike,
    policies: Sequence[PathLike] = ("fifo", "greedy", "auto"),
    *,
    repeats: int | None = None,
    curve: bool = False,
    settings: Settings | None = None,
    out: PathLike | None = None,
    report: bool = True,
    workers: int | None = None,
    dask: str | None = None,
    progress: Progress | None = None,
    write_progress: Progress | None = None,
    **options: Any,
) -> Comparison:
    """Replay `trace` under each policy; the first is the baseline. The other arguments are those of `simulate`.

    If the trace has real start times, the first is taken as the present policy and its replay is checked against
    them. On a fleet with a Slurm site's rules, `slurm` is then put first.

    With `repeats`, each policy is replayed that many times, with consecutive seeds and 30 s of jitter. With
    `curve`, each that rents is also replayed with less and more patience, for the curve of cost against delay.
    The replays share `workers` processes, by default one for each core, or the Dask scheduler at the address `dask`.
    """
    named = listed(policies)
    repeated, recipes = repetitions(options, repeats), as_recipes(named, settings)
    check_names(recipes)
    hardware, jobs = as_fleet(fleet), as_trace(trace)

    if _is_recorded_site(jobs, hardware, repeated[0]):
        recipes = _with_slurm_first(recipes)
    if curve and not hardware.clouds:
        raise InputError("--curve plots cloud cost, but the fleet has no cloud. Add `clouds` to the fleet file.")
    inputs = input_files(jobs, hardware, named, repeated[0])
    output = None if out is None else comparison_output(out, [each.name for each in recipes], report, inputs)
    cases = []
    for recipe in reversed(recipes):  # the baseline is usually the quickest, and cores idle least if that is last
        cases += [ReplayCase(hardware, recipe, each) for each in repeated]
        cases += [ReplayCase(hardware, *variant) for variant in (_variants(recipe, repeated[0]) if curve else [])]
    due, finished = Counter(case.recipe.name for case in cases), defaultdict[str, dict[int, Run]](dict)
    outcomes = {}
    with open_runner(jobs, workers, dask) as runner:
        for position, run in replayed(runner, run_of, jobs, cases, progress):
            name = cases[position].recipe.name
            finished[name][position] = run
            if len(finished[name]) == due[name]:  # runs are large, so only the median one is kept
                outcomes[name] = _outcome([run for _, run in sorted(finished.pop(name).items())], len(repeated))
    runs = {recipe.name: outcomes[recipe.name][0] for recipe in recipes}

    summary = {
        "version": VERSION,
        "recorded": against_reality([outcomes[name][1] for name in runs]),
        "repeats": len(repeated),
        "confidence": interval_rank(len(repeated))[1],
        "synthetic": jobs.synthetic,
        "currency": hardware.currency,
        "policies": {name: outcomes[name][1] for name in runs},
    }
    if output:
        save_comparison(summary, runs, output, report, progress=write_progress)
    return Comparison(summary, runs)


def _is_recorded_site(trace: Trace, fleet: Fleet, options: Options) -> bool:
    recorded = options.compress == 1 and trace.jobs["recorded_delay"].count() > 0
    return recorded and any(cluster.slurm for cluster in fleet.clusters)


def _with_slurm_first(recipes: Sequence[Recipe]) -> list[Recipe]:
    """The site's own rules are its present policy, whether they were asked for or not."""
    present = next((each for each in recipes if each.name == "slurm"), None) or preset("slurm")
    return [present, *(each for each in recipes if each is not present)]


def _outcome(runs: list[Run], repeats: int) -> tuple[Run, dict[str, Any]]:
    """The median run of one policy, and its figures. Any runs after the repeats are points of its curve."""
    middle = sorted(runs[:repeats], key=lambda run: run.summary["mean_delay"] or 0.0)[(repeats - 1) // 2]
    figures = middle.summary | medians([run.summary for run in runs[:repeats]])
    if points := runs[repeats:]:
        figures["curve"] = [{key: point.summary[key] for key in _ON_THE_CURVE} for point in points]
    return middle, figures


def _variants(recipe: Recipe, options: Options) -> list[tuple[Recipe, Options]]:
    """The same policy with each of `_WAIT_FACTORS` times its patience."""
    stage = registry.build(recipe).burst
    if isinstance(stage, Lhrs):
        return [(recipe, options.model_copy(update={"delay_budget": options.delay_budget * x})) for x in _WAIT_FACTORS]
    given = [name for name in ("k", "wait", "budget") if getattr(stage, name, None) is not None]
    return [
        (registry.amend(recipe, {f"burst.{name}": getattr(stage, name) * x}), options)
        for name in given[:1]
        for x in _WAIT_FACTORS
    ]
