"""Teaches a new estimator what an earlier one had learned, by going through the same jobs in the same order."""

from collections.abc import Iterable
from typing import NamedTuple

from gpufleet.estimate.base import Estimator
from gpufleet.model.job import Job

JOBS_LEARNED_FROM = 50_000
_LEAVES, _ARRIVES, _STARTS, _LEAVES_AT_ONCE = range(4)  # their order at one instant


class JobLife(NamedTuple):
    """The job did `work` seconds of work up to `until`, when it left, or was last seen if it is `present`."""

    job: Job
    work: float
    until: float
    finished: bool = False
    present: bool = False


def learn_again(estimator: Estimator, lives: Iterable[JobLife]) -> None:
    """The durations of the finished jobs are not enough. The estimator also learns from how long the running and the
    cancelled jobs have lasted, and from the jobs that were submitted together for as long as one of them is left.
    """
    steps = []
    for life in lives:
        start = life.until - life.work
        arrival = min(life.job.submit_time, start)
        steps += [(arrival, _ARRIVES, life), (life.until, _LEAVES if life.until > arrival else _LEAVES_AT_ONCE, life)]
        steps += [(start, _STARTS, life)] if start < life.until else []
    for time, step, life in sorted(steps, key=lambda each: each[:2]):
        estimator.advance(time)
        if step in (_ARRIVES, _STARTS) or life.present:
            estimator.watch(life.job, time if step == _STARTS else None)
            continue
        if life.finished:
            estimator.learn(life.job, life.work)
        estimator.drop(life.job)
