"""Turns a rough wait into a range, by how the most similar earlier waits compared with their rough ones.

Waits that are still going on count too, as lasting at least so long (the Kaplan-Meier estimate). The longest end
last, so leaving them out would make every range too early. All times are compared by their logarithms.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpufleet.model.units import GPU, MINUTE
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.starts.rough import RoughWait
from gpufleet.scheduler.starts.scenarios import NO_LIMIT

EXAMPLES_KEPT = 1000
_QUANTILES = np.array([0.05, 0.5, 0.9])  # waits have a long tail, so less is left out below than above
_NEIGHBOURS = 60
_USUAL_SLOPE, _USUAL_SLOPE_WEIGHT = 0.75, 60.0
_UNLIKE = 2.0  # how far apart a yes and a no are
_PRIOR_JOBS = 3  # what is assumed before any wait has been seen counts as so many
_PRIOR = np.array([NormalDist().inv_cdf((index + 0.5) / 21) for index in range(21)])
_SCENARIO_SPREAD = 2.7  # standard deviations from the least to the greatest of seven


class Situation(NamedTuple):
    """What makes two waits alike."""

    rough: float
    alone: float
    waited: float
    gpus: float
    jobs_ahead: float
    for_a_save: float
    has_run: float


def situation_of(entry: Entry, rough: RoughWait, waited: float) -> Situation:
    return Situation(
        rough=sum(map(_log, rough.waits)) / len(rough.waits),
        alone=_log(rough.alone),
        waited=round(2 * _log(waited)) / 2,  # in steps, so that the jobs of a long queue share their ranges
        gpus=math.log(entry.shape.gpus / GPU + 0.5),
        jobs_ahead=math.log1p(rough.jobs_ahead),
        for_a_save=_UNLIKE * rough.for_a_save,
        has_run=_UNLIKE * bool(entry.attempts),
    )


class Calibration:
    """The last examples, in a ring. Each is a situation, its time, its wait `at_limits`, and how long it lasted."""

    def __init__(self) -> None:
        self.changes = 0
        self._count = 0
        self._situations = np.zeros((EXAMPLES_KEPT, len(Situation._fields)))
        self._times, self._lasted = np.zeros(EXAMPLES_KEPT), np.zeros(EXAMPLES_KEPT)  # infinite while the job waits
        self._started, self._at_limits = np.zeros(EXAMPLES_KEPT, dtype=bool), np.zeros(EXAMPLES_KEPT)
        self._jobs = [""] * EXAMPLES_KEPT
        self.waiting: dict[str, list[int]] = {}  # the places of each job's examples, the oldest first

    def add(self, job: str, situation: Situation, time: float, at_limits: float = NO_LIMIT) -> None:
        place = self._count % EXAMPLES_KEPT
        if place in (places := self.waiting.get(self._jobs[place], [])):
            places.remove(place)
            if not places:
                del self.waiting[self._jobs[place]]
        self._situations[place], self._times[place] = [round(each, 3) for each in situation], time
        self._lasted[place], self._started[place], self._jobs[place] = math.inf, False, job
        self._at_limits[place] = round(at_limits, 3)
        self.waiting.setdefault(job, []).append(place)
        self._count += 1
        self.changes += 1

    def end(self, job: str, time: float, started: bool) -> None:
        """If the job has left the queue otherwise, its wait would have lasted at least until now."""
        for place in self.waiting.pop(job, ()):
            self._lasted[place], self._started[place] = round(max(0.0, time - self._times[place]), 3), started
            self.changes += 1

    def last_seen(self, job: str) -> float:
        return float(self._times[self.waiting[job][-1]])

    def waits(self, situation: Situation, rough: RoughWait, now: float) -> list[float]:
        """The shortest, the likeliest and the longest wait from now."""
        kept = min(self._count, EXAMPLES_KEPT)
        lasted = np.minimum(self._lasted[:kept], now - self._times[:kept])
        known = np.flatnonzero(self._started[:kept] | (lasted >= MINUTE))
        distances = np.square(self._situations[known] - situation).sum(axis=1)
        near = known[np.lexsort((self._times[known], distances))[:_NEIGHBOURS]]
        roughs, seen = self._situations[near, 0], np.log(MINUTE + np.maximum(lasted[near], 0.0))
        started, prior = self._started[near], _prior(situation, rough)
        seen += _slope(roughs[started], seen[started]) * (situation.rough - roughs)
        # Only a wait that outlasted the time limits of the jobs in its way suggests that this one will.
        most, outlasted = _log(rough.at_limits), lasted[near] > self._at_limits[near] + MINUTE
        seen = np.where(outlasted, seen, np.minimum(seen, most))
        weights = np.concatenate([np.ones(len(near)), np.full(len(prior), _PRIOR_JOBS / len(prior))])
        ended = np.concatenate([started, np.ones(len(prior), dtype=bool)])
        # The prior keeps its width, for what the examples have not shown, but moves to where they are.
        _, middle, _ = _quantiles(np.concatenate([seen, situation.rough + prior]), weights, ended)
        assumed = middle + prior if outlasted.any() else np.minimum(middle + prior, most)
        found = _quantiles(np.concatenate([seen, assumed]), weights, ended)
        return [max(0.0, round(math.exp(each) - MINUTE, 3)) for each in found]

    def save(self) -> list[list[Any]]:
        """As JSON values, the oldest first. Only a job that still waits is named."""
        rows = []
        for number in range(max(0, self._count - EXAMPLES_KEPT), self._count):
            place = number % EXAMPLES_KEPT
            lasted = float(self._lasted[place])
            outcome = self._jobs[place] if lasted == math.inf else [lasted, bool(self._started[place])]
            time, at_limits = float(self._times[place]), float(self._at_limits[place])
            rows.append([self._situations[place].tolist(), time, at_limits, outcome])
        return rows

    def restore(self, saved: list[list[Any]]) -> None:
        for situation, time, at_limits, outcome in saved:
            waits = isinstance(outcome, str)
            self.add(outcome if waits else "", Situation(*situation), time, at_limits)
            if not waits:
                self.end("", time + outcome[0], outcome[1])


def _log(seconds: float) -> float:
    """Differences of less than a minute hardly count."""
    return math.log(MINUTE + seconds)


def _slope(roughs: NDArray[np.float64], real: NDArray[np.float64]) -> float:
    """How much of a difference between two rough waits shows in the real ones, held near what is usual."""
    spread = roughs - roughs.sum() / max(1, len(roughs))
    slope = (spread @ real + _USUAL_SLOPE * _USUAL_SLOPE_WEIGHT) / (spread @ spread + _USUAL_SLOPE_WEIGHT)
    return min(1.0, max(0.0, float(slope)))


def _prior(situation: Situation, rough: RoughWait) -> NDArray[np.float64]:
    """Around zero, and wider where the scenarios differ. Below, it allows for passing the jobs ahead."""
    above = math.hypot(1.0, (_log(rough.waits[-1]) - _log(rough.waits[0])) / _SCENARIO_SPREAD)
    below = math.hypot(above, max(0.0, situation.rough - situation.alone) / 2)
    prior: NDArray[np.float64] = _PRIOR * np.where(_PRIOR < 0, below, above)
    return prior


def _quantiles(values: NDArray[np.float64], weights: NDArray[np.float64], ended: NDArray[np.bool_]) -> list[float]:
    order = np.argsort(values, kind="stable")
    at_risk = np.cumsum(weights[order][::-1])[::-1]
    share_ended = 1 - np.cumprod(1 - (weights * ended)[order] / at_risk)
    found: list[float] = values[order][np.minimum(np.searchsorted(share_ended, _QUANTILES), len(values) - 1)].tolist()
    return found
