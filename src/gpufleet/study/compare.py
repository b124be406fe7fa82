"""Replay a trace under several policies, with repeats for intervals."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.run import VERSION, Run
from gpufleet.model.errors import InputError
from gpufleet.model.recipe import Recipe
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options, checked_options
from gpufleet.replay.replay import FIGURES, replay
from gpufleet.study.inputs import FleetLike, Settings, TraceLike, as_fleet, as_recipes, as_trace, paths_of
from gpufleet.study.saving import save_comparison

REPEAT_JITTER = 30.0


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
    settings: Settings | None = None,
    out: PathLike | None = None,
    report: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> Comparison:
    """Replay `trace` under each policy; the first is the baseline. The other arguments are those of `simulate`.

    With `repeats`, each policy is replayed that many times, with consecutive seeds and 30 s of jitter.
    """
    named = [policies] if isinstance(policies, str | os.PathLike) else policies
    repetitions, recipes = _repetitions(options, repeats), as_recipes(named, settings)
    _check_names(recipes)
    hardware, jobs = as_fleet(fleet), as_trace(trace)

    figures, runs, done = {}, {}, 0

    def tell(share: float) -> None:
        if progress:
            progress((done + share) / (len(recipes) * len(repetitions)))

    for recipe in recipes:
        repeated = []
        for each in repetitions:
            repeated.append(replay(jobs, hardware, recipe, each, tell))
            done += 1
            tell(0.0)
        middle = sorted(repeated, key=lambda run: run.summary["mean_delay"] or 0.0)[(len(repeated) - 1) // 2]
        runs[recipe.name] = middle
        figures[recipe.name] = middle.summary | _medians([run.summary for run in repeated])

    summary = {
        "version": VERSION,
        "repeats": len(repetitions),
        "confidence": _interval_rank(len(repetitions))[1],
        "synthetic": jobs.synthetic,
        "policies": figures,
    }
    if out is not None:
        save_comparison(summary, runs, out, report, paths_of(jobs, fleet, *named, repetitions[0].failures))
    return Comparison(summary, runs)


def _repetitions(options: dict[str, Any], repeats: int | None) -> list[Options]:
    if repeats is None:
        return [checked_options(options)]
    if repeats < 1:
        raise InputError(f"--repeats cannot be {repeats}. Give 1 or more.")
    first = checked_options({"jitter": REPEAT_JITTER, **options})
    return [first.model_copy(update={"seed": first.seed + repeat}) for repeat in range(repeats)]


def _check_names(recipes: list[Recipe]) -> None:
    """Each policy's name becomes a folder."""
    if not recipes:
        raise InputError("There is nothing to compare. Name at least one --policy.")
    seen = set()
    for name in (recipe.name for recipe in recipes):
        if not re.fullmatch(r"\w[\w .+=,()-]{0,99}", name) or name.endswith((".html", ".json")):
            raise InputError(f"The policy name '{name}' cannot name a folder. Give its file a plain `name`.")
        if name.casefold() in seen:
            raise InputError(f"Two policies are named '{name}'. Leave one out, or give its file another `name`.")
        seen.add(name.casefold())


def _medians(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    rank = _interval_rank(len(summaries))[0]
    values = {key: sorted(s[key] for s in summaries) for key in FIGURES if all(s[key] is not None for s in summaries)}
    intervals = {key: [each[rank], each[-1 - rank]] for key, each in values.items()}
    return {key: median(each) for key, each in values.items()} | {"intervals": intervals}


def _interval_rank(count: int) -> tuple[int, float]:
    """How many values to drop from each end, and the chance that what is left spans the true median.

    Delays are far from normal, so this is the sign test's interval: the narrowest with 95%, or else the range.
    """
    rank, missed = 0, 2 / 2**count
    while (wider := missed + 2 * math.comb(count, rank + 1) / 2**count) <= 0.05:
        rank, missed = rank + 1, wider
    return rank, 1 - missed
