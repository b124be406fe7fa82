"""Finds stages by name, checks their settings, and builds a recipe.

Another package adds a stage with an entry point in the group `gpufleet.stages`, named `STEP.NAME`.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from gpufleet.estimate.base import Estimator
from gpufleet.estimate.learned import Learned
from gpufleet.estimate.user_history import UserHistory
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.recipe import Choice, Recipe
from gpufleet.policy.auto.burst import RentAndReturn
from gpufleet.policy.auto.network import LeastSlowdown
from gpufleet.policy.auto.order import ExpectedWork
from gpufleet.policy.auto.place import LeastNeededCluster, LeastWaste
from gpufleet.policy.auto.reserve.weighed import WeighedReservations
from gpufleet.policy.auto.room import CheapestPreemption
from gpufleet.policy.auto.split import ShareIfSooner
from gpufleet.policy.auto.types.stage import MostGain
from gpufleet.policy.methods import (
    defrags,
    easy,
    fair_share,
    fgd,
    max_sm,
    mcg,
    plain,
    preempt,
    routing,
    starburst,
    vclos,
)
from gpufleet.policy.methods.gavel.rounds import FairRounds
from gpufleet.policy.methods.lhrs.placer import LearnedPlace, LearnedRent
from gpufleet.policy.methods.lhrs.rule import Lhrs
from gpufleet.policy.methods.slurm.priority import Multifactor
from gpufleet.policy.methods.slurm.select import ConsTres
from gpufleet.policy.methods.slurm.walk import MainAndBackfill
from gpufleet.scheduler.features.burst_stage import CloudBurstStage
from gpufleet.scheduler.features.rebalancing import Rebalance
from gpufleet.scheduler.features.sharing import GpuSharingStage
from gpufleet.scheduler.features.type_choice import GpuTypeStage
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.placement.stages import ChooseCluster, Place, TightestFit
from gpufleet.scheduler.plugin_set import Stages
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.stages import FairShare, Order, QueueTraversal, ReservationStage

_BASES: dict[str, type] = {
    "share": FairShare,
    "order": Order,
    "walk": QueueTraversal,
    "types": GpuTypeStage,
    "cluster": ChooseCluster,
    "place": Place,
    "network": NetworkStage,
    "room": MakeRoom,
    "reserve": ReservationStage,
    "tidy": Rebalance,
    "burst": CloudBurstStage,
    "split": GpuSharingStage,
    "estimate": Estimator,
}

BUILT_IN: dict[str, dict[str, type | None]] = {
    "share": {"none": None, "recent-use": fair_share.RecentUse},
    "order": {
        "arrival": plain.ArrivalOrder,
        "shortest": plain.ShortestFirst,
        "least-gpu-time": plain.LeastGpuTime,
        "attained-service": preempt.AttainedService,
        "multifactor": Multifactor,
        "expected-work": ExpectedWork,
    },
    "walk": {"in-order": plain.TryInOrder, "adaptive-window": mcg.AdaptiveWindow, "slurm": MainAndBackfill},
    "types": {"none": None, "rounds": FairRounds, "most-gain": MostGain},
    "cluster": {"none": None, "balance": mcg.Balance, "least-needed": LeastNeededCluster},
    "place": {
        "tightest": TightestFit,
        "random": fgd.AnyNode,
        "best-fit": fgd.BestFit,
        "fgd": fgd.Fgd,
        "queue-aware": mcg.QueueAware,
        "space-time": defrags.SpaceTime,
        "cons-tres": ConsTres,
        "learned": LearnedPlace,
        "least-waste": LeastWaste,
    },
    "network": {
        "ecmp": routing.Ecmp,
        "source-routing": routing.SourceRouting,
        "balanced-routing": routing.BalancedRouting,
        "vclos": vclos.Vclos,
        "ocs-vclos": vclos.OcsVclos,
        "least-slowdown": LeastSlowdown,
    },
    "room": {"none": None, "outranked": preempt.PreemptByRank, "cheapest": CheapestPreemption},
    "reserve": {"none": None, "backfill": easy.Backfill, "weighed": WeighedReservations},
    "tidy": {"none": None, "defragment": defrags.Defragment},
    "burst": {
        "none": None,
        "no-wait": starburst.NoWait,
        "constant-wait": starburst.ConstantWait,
        "compute-wait": starburst.ComputeWait,
        "star-wait": starburst.StarWait,
        "lhrs": Lhrs,
        "learned": LearnedRent,
        "round-trip": RentAndReturn,
    },
    "split": {
        "none": None,
        "time-slice": max_sm.TimeSlice,
        "even-split": max_sm.EvenSplit,
        "max-sm": max_sm.MaxSm,
        "sooner": ShareIfSooner,
    },
    "estimate": {"learned": Learned, "user-history": UserHistory},
}


def build(recipe: Recipe, estimator: Estimator | None = None) -> Stages:
    """Fresh stages for one scheduler. An `estimator` takes the place of the recipe's."""
    built = {step: _build_stage(step, choice) for step, choice in recipe.steps.items()}
    if estimator:
        built["estimate"] = estimator
    return Stages(**built)


def amend(recipe: Recipe, changes: Mapping[str, object]) -> Recipe:
    """Apply `STEP: STAGE` changes, which start from the stage's defaults, and then `STEP.SETTING: VALUE` ones."""
    steps = dict(recipe.steps)
    for key, value in sorted(changes.items(), key=lambda change: "." in change[0]):
        step, _, setting = key.partition(".")
        if step not in _BASES:
            raise InputError(f"Unknown step '{step}'. {suggest(step, _BASES)}")
        if setting:
            steps[step] = Choice(steps[step].use, {**steps[step].settings, setting.replace("-", "_"): value})
        elif (name := "none" if value is None else str(value)) != steps[step].use:
            steps[step] = Choice(name)
    return dataclasses.replace(recipe, steps=steps)


def has_setting(recipe: Recipe, key: str) -> bool:
    """Whether `STEP.SETTING` means something to this recipe."""
    step, _, setting = key.partition(".")
    return step in _BASES and setting.replace("-", "_") in _settings_of(_stage_class(step, recipe.steps[step].use))


def describe(recipe: Recipe) -> dict[str, dict[str, object]]:
    """Every step's stage with all its settings, defaults included, as a policy file would give them."""
    described = {}
    for step, choice in recipe.steps.items():
        stage = _build_stage(step, choice)
        names = _settings_of(_stage_class(step, choice.use))
        described[step] = {"use": choice.use} | {name: getattr(stage, name) for name in names}
    return described


def _build_stage(step: str, choice: Choice) -> Any:
    stage = _stage_class(step, choice.use)
    known, settings = _settings_of(stage), {}
    for name, value in choice.settings.items():
        if name not in known:
            raise InputError(f"The {step} stage '{choice.use}' has no setting '{name}'. {suggest(name, known)}")
        try:
            settings[name] = known[name].validate_python(value)
        except ValidationError as error:
            raise InputError(f"Setting {step}.{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    return stage and stage(**settings)


def _stage_class(step: str, name: str) -> type | None:
    if name in BUILT_IN[step]:
        return BUILT_IN[step][name]
    points = entry_points(group="gpufleet.stages")
    added = {point.name.partition(".")[2]: point for point in points if point.name.startswith(f"{step}.")}
    if name not in added:
        raise InputError(f"Unknown {step} stage '{name}'. {suggest(name, [*BUILT_IN[step], *added])}")
    stage = added[name].load()
    if not (isinstance(stage, type) and issubclass(stage, _BASES[step])):
        raise InputError(f"The entry point {step}.{name} must name a subclass of {_BASES[step].__name__}.")
    return stage


@cache
def _settings_of(stage: type | None) -> dict[str, TypeAdapter[Any]]:
    if stage is None or not dataclasses.is_dataclass(stage):
        return {}
    hints = get_type_hints(stage, include_extras=True)
    config = ConfigDict(allow_inf_nan=False)
    return {field.name: TypeAdapter(_lenient(hints[field.name]), config=config) for field in dataclasses.fields(stage)}


def _lenient(hint: Any) -> Any:
    """Let a list be given as `1,2,3`, and no value as `none`, which is all that a command line can easily say."""
    if type(None) in get_args(hint):
        return Annotated[hint, BeforeValidator(lambda value: None if value == "none" else value)]
    if get_origin(hint) is not tuple:
        return hint
    return Annotated[
        hint, BeforeValidator(lambda v: v if isinstance(v, list | tuple) else str(v).split(",") if v != "" else ())
    ]
