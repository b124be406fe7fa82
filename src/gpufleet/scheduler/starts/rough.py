"""A job's rough wait: until there is room for it and the jobs ahead have had theirs, if no more arrive."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from gpufleet.model.reason import Cause
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.starts.backlog import Ahead, Backlog, Rivalry
from gpufleet.scheduler.starts.scenarios import DRAWN, NO_LIMIT, SCENARIOS
from gpufleet.scheduler.starts.supply import Supply, supply_of_jobs, supply_of_nodes
from gpufleet.scheduler.view import NodesByCluster, SchedulerView

_LIMITS = (Cause.TEAM_LIMIT, Cause.WEIGHTED_LIMIT, Cause.QOS_LIMIT, Cause.ASSOCIATION_LIMIT, Cause.ARRAY_LIMIT)


class RoughWait(NamedTuple):
    """`waits` are those of the drawn scenarios, in order. `alone` is the wait if no job were ahead."""

    waits: tuple[float, ...]
    alone: float
    jobs_ahead: int
    for_a_save: bool  # room will be made for it once a running job has saved its work
    at_limits: float = NO_LIMIT  # the wait if every job ran until its time limit


class _Competition(NamedTuple):
    supply: Supply
    ahead: list[Ahead]  # for each number of blocks


class RoughWaits:
    """For one time. It reads each queue and each set of nodes when first asked, and keeps what it has read."""

    def __init__(self, state: SchedulerView, now: float) -> None:
        self._state, self._now = state, now
        self._backlogs: dict[Hashable, Backlog] = {}
        self._competitions: dict[Hashable, _Competition] = {}
        self._to_fit: dict[tuple[Supply, JobShape], list[float]] = {}
        self._waits: dict[tuple[Backlog, RequestClass, int], RoughWait] = {}
        self._running: dict[str | None, list[Entry]] | None = None

    def backlog(self, queue: WaitQueue) -> Backlog:
        if (order := (queue, queue.standing)) not in self._backlogs:  # an edit of the teams changes the order
            self._backlogs[order] = Backlog(self._state, queue, self._now)
        return self._backlogs[order]

    def of(self, entry: Entry) -> RoughWait:
        backlog = self.backlog(entry.request_class.queue)
        if (place := (backlog, entry.request_class, backlog.blocks_before(entry))) not in self._waits:
            self._waits[place] = self._work_out(entry, backlog, place[2])
        return self._waits[place]

    def _work_out(self, entry: Entry, backlog: Backlog, blocks: int) -> RoughWait:
        supply, totals = self._competition(entry, backlog)
        shape, ahead = entry.shape, totals[blocks]
        if (supply, shape) not in self._to_fit:
            self._to_fit[supply, shape] = supply.time_to_fit(shape)
        to_fit, to_save = self._to_fit[supply, shape], self._time_to_save(entry.request_class)
        to_pass = [supply.time_to_pass(shape.gpus, ahead, scenario) for scenario in range(SCENARIOS)]
        alone = median(to_fit[:DRAWN])
        if to_save is not None:
            waits = [max(to_save, each) if ahead.jobs else to_save for each in to_pass[:DRAWN]]
            return RoughWait(tuple(sorted(waits)), alone, ahead.jobs, for_a_save=True)
        *drawn, at_limits = [max(each) for each in zip(to_fit, to_pass, strict=True)]
        # If it seems to fit now, something such as CPUs or links is in the way until a job ends.
        waits = [wait or supply.first_release(scenario) for scenario, wait in enumerate(drawn)]
        return RoughWait(tuple(sorted(waits)), alone, ahead.jobs, for_a_save=False, at_limits=at_limits or NO_LIMIT)

    def _time_to_save(self, request_class: RequestClass) -> float | None:
        reason, now = request_class.reason, self._now
        saver = self._state.entries.get(request_class.diagnosis.other)
        if not (reason and reason.cause is Cause.NEXT_SAVE and saver and saver.attempt and saver.job.periodic):
            return None
        return max(0.0, saver.attempt.next_save(saver.job, now) - now)

    def _competition(self, entry: Entry, backlog: Backlog) -> _Competition:
        """What the job waits for: nodes; or the jobs that fill its team's limit; or those that fill the clouds."""
        state, options = self._state, entry.shape.options
        reason, team = entry.request_class.reason, entry.job.team
        limited = bool(options and reason and reason.cause in _LIMITS and self._running_for(team))
        key = backlog, team if limited else tuple(options.items())
        if key not in self._competitions:
            if limited:
                supply, rivalry = supply_of_jobs(state, self._running_for(team), self._now), _by_team(team)
            elif options:
                supply, rivalry = supply_of_nodes(state, options, self._now), _by_overlap(options)
            else:
                supply, rivalry = supply_of_jobs(state, self._running_for(None), self._now), _by_overlap(options)
            self._competitions[key] = _Competition(supply, backlog.totals(rivalry))
        return self._competitions[key]

    def _running_for(self, team: str | None) -> list[Entry]:
        """On owned nodes. With no team, the jobs that are in clouds."""
        if self._running is None:
            self._running = defaultdict(list)
            for entry in self._state.entries.values():
                if entry.attempt:
                    self._running[None if entry.allocation.rental else entry.job.team].append(entry)
        return [entry for entry in self._running[team] if entry.attempt]


def _by_team(team: str) -> Rivalry:
    return lambda classes: [
        float(each.shape.gpus) if each.keys and each.keys[0][-1].job.team == team else 0.0 for each in classes
    ]


def _by_overlap(options: NodesByCluster) -> Rivalry:
    """By the share of the other's nodes that are among these. Jobs that only a cloud can take all compete."""

    @cache
    def gpus_of(shape: JobShape) -> float:
        reach = shared = 0
        for cluster, nodes in shape.options.items():
            reach += nodes.bit_count()
            shared += (nodes & options.get(cluster, 0)).bit_count()
        return shape.gpus * (shared / reach if reach else 1.0)

    return lambda classes: list(map(gpus_of, map(attrgetter("shape"), classes)))
