"""Turns what a caller names into traces, fleets, recipes and runs."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import read_fleet
from gpufleet.formats.policy import read_policy
from gpufleet.formats.run import Run, read_run
from gpufleet.formats.trace import Trace, read_trace
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.policy import registry
from gpufleet.policy.presets import preset
from gpufleet.replay.options import Options

TraceLike = Trace | PathLike | Iterable[PathLike]
FleetLike = Fleet | PathLike
Settings = Mapping[str, object]


def as_trace(trace: TraceLike) -> Trace:
    return trace if isinstance(trace, Trace) else read_trace(trace)


def as_fleet(fleet: FleetLike) -> Fleet:
    return fleet if isinstance(fleet, Fleet) else read_fleet(fleet)


def as_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else read_run(run)


def listed(given: Any) -> list[Any]:
    """A caller may name one thing where several are allowed."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def input_files(trace: Trace, fleet: Fleet, policies: Iterable[PathLike], options: Options) -> list[PathLike]:
    """The files that a replay reads, which its output must not replace."""
    return [*trace.files, *fleet.files, *filter(is_policy_file, policies), *options.files]


def is_policy_file(policy: PathLike) -> bool:
    return Path(policy).suffix.casefold() in (".yaml", ".yml")


def as_recipes(policies: Sequence[PathLike], settings: Settings | None) -> list[Recipe]:
    """A stage is swapped in every policy. A setting goes to those whose stage has it, and one at least must."""
    swaps = {key: value for key, value in (settings or {}).items() if "." not in key}
    recipes = [registry.amend(_recipe(policy), swaps) for policy in policies]
    for key, value in (settings or {}).items():
        if key not in swaps:
            takers = [recipe for recipe in recipes if registry.has_setting(recipe, key)] or recipes
            recipes = [registry.amend(recipe, {key: value}) if recipe in takers else recipe for recipe in recipes]
    for recipe in recipes:
        registry.build(recipe)  # a wrong setting is refused before any replay starts
    return recipes


def check_names(recipes: list[Recipe]) -> None:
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


def _recipe(policy: PathLike) -> Recipe:
    if not is_policy_file(policy):
        return preset(str(policy))
    file = read_policy(Path(policy))
    where: tuple[str | int, ...] = ("base",)
    try:
        recipe = preset(file.base)
        for key, value, where in file.changes:  # noqa: B007 (the handler names the place)
            recipe = registry.amend(recipe, {key: value})
            registry.build(recipe)
    except InputError as error:
        file.document.fail(where, str(error))
    return dataclasses.replace(recipe, name=file.name, clairvoyant=recipe.clairvoyant or file.clairvoyant)


def row_of(job: str, run: Run) -> dict[str, Any]:
    """The job's row of `run.jobs`."""
    if not len(found := run.jobs.filter(job_id=str(job))):
        raise InputError(f"The run has no job '{job}'. Its ids, such as {run.jobs['job_id'][0]}, are in jobs.csv.")
    return found.row(0, named=True)
