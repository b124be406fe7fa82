"""A wait limit for each job, which follows its size, the load and what is left of the delay budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Interval

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.cloud import Quote
from gpufleet.model.units import DAY, GPU, MINUTE
from gpufleet.policy.methods.lhrs.load import Load, LoadMonitor
from gpufleet.policy.methods.lhrs.tuning import DelayBudget, WaitLimitTuner
from gpufleet.policy.methods.lhrs.weights import weights_from
from gpufleet.scheduler.features.burst_stage import CloudBurstStage
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.view import SchedulerView

_INTERVAL, _SHORTEST_INTERVAL = 10 * MINUTE, 10.0  # between revisions
_HORIZON = 30 * DAY  # at which expected durations are cut
_ROUNDING = 1e-3  # seconds: a job that is woken at its limit counts as past it


@dataclass
class Lhrs(CloudBurstStage):
    """A job may wait θ · GPUs · expected duration · h(load), and goes to the cloud when that has passed (reneges).

    h is the load, once it is above 1, to the power minus `damping`: the longer the queue, the less one more
    waiting job does to keep owned GPUs busy. A job goes at once (balks) if what is left of its limit is less
    than `balk` times the soonest that it could start. θ is tuned in steps of at least `least_step`.
    """

    uses_estimates = True
    saved_as = "delay-budget"

    damping: Annotated[float, Interval(ge=0, le=10)] = 1.0
    balk: Annotated[float, Ge(0)] = 3.0
    least_step: Annotated[float, Interval(ge=0, le=1)] = 0.0002
    weights: tuple[Annotated[float, Ge(0)], ...] = (0.6, 0.3, 0.1)
    pairs: tuple[Annotated[float, Interval(ge=0.01, le=100)], ...] = ()

    def __post_init__(self) -> None:
        self.weighing = weights_from(self.weights, self.pairs)

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self.load, self.monitor = Load(0.0, 0.0, 0.0, 0.0), LoadMonitor(state)
        self.tuner = WaitLimitTuner(state.delay_budget / 2, self.least_step)
        self.revise_at = self._step_at = -math.inf
        self.budget = DelayBudget(state)

    def save(self) -> dict[str, Any]:
        return {"budget": self.budget.save(), "tuner": self.tuner.save()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.budget.restore(saved["budget"])
        self.tuner.restore(saved["tuner"])

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self.monitor.follow(nodes)

    def on_arrive(self, entry: Entry) -> None:
        self.budget.open(entry)

    def on_start(self, entry: Entry) -> None:
        if entry.allocation.tasks:
            self.monitor.note(entry)

    def on_leave(self, entry: Entry) -> None:
        self.monitor.drop(entry)

    def on_end(self, entry: Entry) -> None:
        self.budget.close(entry)

    @property
    def may_delay(self) -> bool:
        return self.tuner.ease > 0

    def revise(self) -> bool:
        state = self.state
        if state.now < self.revise_at:
            return False
        left, full = self.budget.balance()
        self.tuner.observe(left, full)
        self.load = self.monitor.read()
        waiting = sum(entry.state is WAITING for entry in state.entries.values())
        if waiting and state.now >= self._step_at:  # while nobody has to wait, θ makes no difference to learn from
            self.tuner.step()
            self._step_at = state.now + _INTERVAL
        # Soon enough that those who wait cannot overdraw the account unseen.
        until_half_is_gone = left / 2 / waiting if waiting and left > 0 else math.inf
        self.revise_at = state.now + min(_INTERVAL, max(until_half_is_gone, _SHORTEST_INTERVAL))
        return True

    def leave_at(self, entry: Entry) -> float:
        patience = self.patience(entry)
        time = self.state.now + (0.0 if patience < _ROUNDING or self.balks(entry, patience) else patience)
        # Renting a slower type is a delay too. So the job first waits for as long, unless it would surely wait longer.
        if self.state.speeds and (lost := self._lost_by_renting(entry)) > self.monitor.soonest_start(entry):
            return max(time, entry.since + lost)
        return time

    def _lost_by_renting(self, entry: Entry) -> float:
        """How much longer it would run on the fastest type on offer than on the fastest that is owned."""
        state, bursting = self.state, self.state.find(Bursting)
        assert bursting
        rented = max(self.speed(entry, quote) for quote in bursting.offers.quotes(entry.job))
        owned = max((state.speed(entry.job, name) for name in entry.shape.by_type), default=1.0)
        return self.lasts(entry) * (1 / rented - 1 / owned)

    def balks(self, entry: Entry, patience: float) -> bool:
        return self.balk * self.monitor.soonest_start(entry) > patience

    def patience(self, entry: Entry) -> float:
        """The job's limit, less the delay that it has had."""
        now, h = self.state.now, math.pow(max(self.load.level, 1.0), -self.damping)
        limit = self.tuner.theta * entry.job.request.gpus / GPU * self.lasts(entry) * h
        return limit - (now - entry.job.submit_time - entry.ran(now))

    def lasts(self, entry: Entry) -> float:
        state, notes = self.state, self.state.notes(entry)
        if "lasts" not in notes:
            notes["lasts"] = state.estimator.forecast(entry.job).mean_remaining(entry.ran(state.now), _HORIZON)
        return notes["lasts"]

    def prefer(self, entry: Entry, quotes: list[Quote]) -> list[Quote]:
        """By the weights: each quote's cost, completion time and GPUs paid for, against the least on offer.

        The cost is that of the job's work. A type's speed is not weighed again as time: the delay budget judges it.
        Types that would overspend that come last, the fastest first.
        """
        quotes = self.allowed(entry, quotes)
        if len(quotes) < 2:
            return quotes
        lasts, speeds = self.lasts(entry), [self.speed(entry, quote) for quote in quotes]
        measures = [
            (quote.cost(quote.cloud.startup_time + lasts / speed), quote.cloud.startup_time + lasts, quote.gpus)
            for quote, speed in zip(quotes, speeds, strict=True)
        ]
        least = [min(column) or 1e-9 for column in zip(*measures, strict=True)]
        scores = [sum(w * m / low for w, m, low in zip(self.weighing, each, least, strict=True)) for each in measures]
        enough = 1 / (1 + self.state.delay_budget * self.may_delay)
        order = sorted(range(len(quotes)), key=lambda index: (-min(speeds[index], enough), scores[index]))
        return [quotes[index] for index in order]
