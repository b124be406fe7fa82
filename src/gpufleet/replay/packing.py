"""FGD's experiment: pods arrive one at a time and never end, and one that does not fit is dropped."""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

from gpufleet.model.decisions import Queued, Start
from gpufleet.model.errors import InputError
from gpufleet.model.events import Cancelled, Event, Submitted
from gpufleet.model.fleet import Fleet
from gpufleet.model.garbage import rare_collections
from gpufleet.model.job import Job, Request
from gpufleet.model.recipe import Recipe
from gpufleet.model.units import GPU
from gpufleet.policy import registry
from gpufleet.policy.presets import placement_of
from gpufleet.replay.driver import Progress
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.view import SchedulerOptions

_MOST_PODS = 10_000_000
_PODS_BETWEEN_REPORTS = 64


@dataclass(frozen=True)
class Packing:
    """The pods in the order that they arrived, and whether each was placed."""

    pods: list[Request]
    placed: list[bool]
    cpu_seconds: float


def pack_pods(
    listed: list[Request], fleet: Fleet, recipe: Recipe, demand: float, seed: int, progress: Progress | None = None
) -> Packing:
    pods = arrivals(listed, demand * fleet.gpus * GPU, seed)
    jobs = [Job(str(number), 0.0, pod) for number, pod in enumerate(pods)]
    stages = registry.build(placement_of(recipe))
    with rare_collections():
        began = time.process_time()
        scheduler = Scheduler(fleet, stages, SchedulerOptions(seed=seed))
        scheduler.fix_demand(Counter(listed))
        placed, dropped = [], list[Event]()
        for job in jobs:
            decisions = scheduler.step(0.0, [*dropped, Submitted(job)])
            placed.append(any(type(decision) is Start for decision in decisions))
            dropped = [Cancelled(job.id) for decision in decisions if type(decision) is Queued]
            if progress and len(placed) % _PODS_BETWEEN_REPORTS == 0:
                progress(len(placed) / len(jobs))
        return Packing(pods, placed, time.process_time() - began)


def arrivals(listed: list[Request], gpus: float, seed: int) -> list[Request]:
    """The list shuffled, then pods drawn from it, until the next would take the demand past `gpus`."""
    sizes = np.array([pod.gpus for pod in listed])
    if not sizes.any():
        raise InputError("No pod asks for a GPU, so the demand can never be reached. Check the GPU column.")
    if gpus / sizes.mean() > _MOST_PODS:
        raise InputError(f"That demand would take over {_MOST_PODS:,} pods. Give a lower --demand.")
    random = np.random.default_rng(seed)
    order = random.permutation(len(listed))
    while sizes[order].sum() <= gpus:
        order = np.concatenate([order, random.integers(len(listed), size=len(order))])
    return [listed[index] for index in order[np.cumsum(sizes[order]) <= gpus]]
