"""One episode of the learned placer's training: a replay in which it explores, and the gradient that this gives."""

import numpy as np
import polars as pl

from gpufleet.formats.run import Run
from gpufleet.formats.trace import Trace
from gpufleet.model.arrays import Floats
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.model.units import HOUR
from gpufleet.policy.methods.lhrs.actor import PARAMETERS, Actor, Decision, advantages_of
from gpufleet.policy.methods.lhrs.placer import LearnedRent
from gpufleet.policy.methods.lhrs.weights import Weights
from gpufleet.replay.options import Options
from gpufleet.replay.replay import replay
from gpufleet.replay.timeline import StepFunction, Timeline, changes_of
from gpufleet.scheduler.scheduler import Scheduler

_HORIZON = 12 * HOUR
_BALANCE = 0.1  # its weight, beside the three that sum to 1


def episode(trace: Trace, fleet: Fleet, recipe: Recipe, options: Options) -> tuple[Floats, float]:
    """The gradient, and the episode's score."""
    log: list[Decision] = []
    placers: list[LearnedRent] = []

    def explore(scheduler: Scheduler) -> None:
        placer = scheduler.state.find(LearnedRent)
        assert placer
        placer.log = log
        placers.append(placer)

    run = replay(trace, fleet, recipe, options, prepare=explore)
    weights, actor = placers[0].weighing, Actor(np.array(placers[0].parameters))
    if len(log) < 2:
        return np.zeros(PARAMETERS), score(run, weights)
    rewards = np.diff(_reward_until(run, weights, np.array([*(decision.time for decision in log), log[-1].time])))
    return actor.gradient(log, advantages_of(log, rewards / _HORIZON, _HORIZON)), score(run, weights)


def score(run: Run, weights: Weights) -> float:
    """The reward for each second until the last submission, counting all cost and delay. Higher is better."""
    timeline = Timeline(run)
    end = float(run.jobs.select(pl.max("end_time")).item() or 0.0)
    return float(_reward_until(run, weights, np.array([end]))[0]) / timeline.span


def _reward_until(run: Run, weights: Weights, times: Floats) -> Floats:
    """Cost is rented GPUs for each owned one, and time is waiting jobs for each that runs, on average."""
    timeline = Timeline(run)
    running = float(run.jobs["duration"].sum()) / timeline.span or 1.0
    rented = StepFunction(changes_of(run.allocations.filter(pl.col("node") == ""), pl.col("gpus") / run.fleet.gpus))
    waiting = StepFunction(changes_of(run.waits, pl.repeat(1 / running, pl.len())))
    while_arriving = times.clip(max=timeline.span)
    return (
        weights.utilization * timeline.utilization().area_until(while_arriving)
        - weights.cost * rented.area_until(times)
        - weights.time * waiting.area_until(times)
        - _BALANCE * timeline.imbalance().area_until(while_arriving)
        - _BALANCE * timeline.fragmentation().area_until(while_arriving)
    )
