"""Many replays of one trace, for `compare`, `sweep` and `plan`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpufleet.formats.run import Run, Summary
from gpufleet.formats.trace import Trace
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options
from gpufleet.replay.replay import replay
from gpufleet.study.runner.calls import Function, Runner

ResultT = TypeVar("ResultT")


class ReplayCase(NamedTuple):
    """One replay, but for its trace."""

    fleet: Fleet
    recipe: Recipe
    options: Options


Placed = tuple[ReplayCase, Path]
"""With the caller's folder, against which a worker must read the files that the options name."""


def run_of(trace: Trace, placed: Placed, progress: Progress | None = None) -> Run:
    case, folder = placed
    with suppress(OSError):
        folder = Path() if folder.samefile(".") else folder  # so that a message names a file as it was given
    given = case.options
    found = {
        "failures": given.failures and folder / given.failures,
        "speeds": folder / given.speeds if isinstance(given.speeds, Path) else given.speeds,
        "profiles": tuple(folder / p for p in given.profiles),
    }
    run = replay(trace, case.fleet, case.recipe, given.model_copy(update=found), progress)
    run.summary.update(given.model_dump(mode="json", include=set(found)))
    return run


def summary_of(trace: Trace, placed: Placed, progress: Progress | None = None) -> Summary:
    return run_of(trace, placed, progress).summary


def replayed(
    runner: Runner,
    make: Function[Trace, Placed, ResultT],
    trace: Trace,
    cases: Sequence[ReplayCase],
    progress: Progress | None = None,
) -> Iterator[tuple[int, ResultT]]:
    """Each case's position, as it is done, with what `run_of` or `summary_of` makes of it."""
    return runner.as_completed(make, trace, [(case, Path.cwd()) for case in cases], progress)
