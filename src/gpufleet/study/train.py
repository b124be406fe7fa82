"""Trains LHRS's placer on the earlier part of a trace, and judges it on the later."""

import dataclasses
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output
from gpufleet.formats.policy import policy_as_yaml
from gpufleet.formats.run import VERSION
from gpufleet.formats.trace import Trace
from gpufleet.model.arrays import Floats
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.policy import registry
from gpufleet.policy.methods.lhrs.actor import Actor, Adam
from gpufleet.policy.methods.lhrs.rule import Lhrs
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options, checked_options
from gpufleet.replay.replay import replay
from gpufleet.replay.training import episode, score
from gpufleet.study.inputs import FleetLike, Settings, TraceLike, as_fleet, as_recipes, as_trace, input_files
from gpufleet.study.repeats import REPEAT_JITTER
from gpufleet.study.runner import open_runner, part_of

_EPISODES_IN_A_ROUND, _TRIALS = 2, 5
_MOST_JOBS_IN_AN_EPISODE, _FEWEST_JOBS = 20_000, 20
_LEARNING_RATE = 0.03
_LEARNED = {"place": "learned", "burst": "learned"}


def train(
    trace: TraceLike,
    fleet: FleetLike,
    out: PathLike,
    *,
    rounds: int = 30,
    holdout: float = 0.4,
    settings: Settings | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the trained placer to `out`, as a policy file. Returns how it and the rule do on the last `holdout`."""
    how, path = checked_options({"jitter": REPEAT_JITTER, **options}), Path(out)
    (rule,), (recipe,) = as_recipes(["lhrs"], settings), as_recipes(["lhrs"], {**(settings or {}), **_LEARNED})
    hardware, jobs = as_fleet(fleet), as_trace(trace)
    _check(hardware, path, rounds)
    output = Output(path.parent, [path.name], input_files(jobs, hardware, [], how), kind="placer")
    earlier, later = _split(jobs, holdout)

    random = np.random.default_rng(how.seed)
    actor, adam, scores = Actor.untrained(random), Adam(_LEARNING_RATE), []
    trained = _EPISODES_IN_A_ROUND * rounds / (_EPISODES_IN_A_ROUND * rounds + 2 * _TRIALS)  # of all the replays
    with open_runner(jobs, workers) as runner:
        for done in range(rounds):
            seeds = random.integers(1 << 31, size=_EPISODES_IN_A_ROUND).tolist()
            replays = [(_window(earlier, random), _with(recipe, actor), _seeded(how, seed)) for seed in seeds]
            results = runner.map(_episode, hardware, replays)
            actor = adam.ascend(actor, np.mean([gradient for gradient, _ in results], axis=0))
            scores.append(float(np.mean([each for _, each in results])))
            if progress:
                progress(trained * (done + 1) / rounds)
        recipe = _with(recipe, actor)
        replays = [(later, each, _seeded(how, seed)) for each in (rule, recipe) for seed in range(_TRIALS)]
        judged = runner.map(_trial, hardware, replays, part_of(progress, trained, 1.0))
    trials = {"rule": judged[:_TRIALS], "learned": judged[_TRIALS:]}

    with output.writing() as scratch:
        text = policy_as_yaml("lhrs", registry.describe(recipe), how.clairvoyant)
        (scratch / path.name).write_text(text, encoding="utf-8")
    return {
        "version": VERSION,
        "clairvoyant": how.clairvoyant,
        "jobs": {"trained_on": len(earlier.jobs), "judged_on": len(later.jobs)},
        "currency": hardware.currency,
        "scores": scores,
        **{name: {key: median(one[key] for one in each) for key in each[0]} for name, each in trials.items()},
    }


def _check(fleet: Fleet, out: Path, rounds: int) -> None:
    if not fleet.clouds:
        raise InputError("The fleet has no cloud, so there is nothing to learn. Add `clouds` to the fleet file.")
    if out.suffix.casefold() not in (".yaml", ".yml"):
        raise InputError(f"--out cannot be {out}. The placer is a policy file, so its name must end in .yaml.")
    if rounds < 1:
        raise InputError(f"--rounds cannot be {rounds}. Give 1 or more.")


def _split(trace: Trace, holdout: float) -> tuple[Trace, Trace]:
    jobs = trace.jobs.drop_nulls("duration").sort("submit_time", maintain_order=True)
    cut = round(len(jobs) * (1 - holdout)) if 0 < holdout < 1 else 0
    if min(cut, len(jobs) - cut) < _FEWEST_JOBS:
        raise InputError(
            f"--holdout {holdout:g} leaves fewer than {_FEWEST_JOBS} of the {len(jobs):,} jobs to train or judge on. "
            "Give a share between 0 and 1, or a longer trace."
        )
    return dataclasses.replace(trace, jobs=jobs.head(cut)), dataclasses.replace(trace, jobs=jobs.slice(cut))


def _window(trace: Trace, random: np.random.Generator) -> Trace:
    first = int(random.integers(max(len(trace.jobs) - _MOST_JOBS_IN_AN_EPISODE, 0) + 1))
    return dataclasses.replace(trace, jobs=trace.jobs.slice(first, _MOST_JOBS_IN_AN_EPISODE))


def _with(recipe: Recipe, actor: Actor) -> Recipe:
    return registry.amend(recipe, {"burst.parameters": actor.parameters.round(5).tolist()})


def _seeded(options: Options, seed: int) -> Options:
    return options.model_copy(update={"seed": seed})


def _episode(fleet: Fleet, case: tuple[Trace, Recipe, Options], _: Progress | None) -> tuple[Floats, float]:
    return episode(case[0], fleet, *case[1:])


def _trial(fleet: Fleet, case: tuple[Trace, Recipe, Options], progress: Progress | None) -> dict[str, float]:
    trace, recipe, options = case
    run, stage = replay(trace, fleet, recipe, options, progress), registry.build(recipe).burst
    assert isinstance(stage, Lhrs)
    figures = {key: run.summary[key] or 0.0 for key in ("cloud_cost", "cloud_gpu_hours", "delay_share", "utilization")}
    return figures | {"score": score(run, stage.weighing)}
