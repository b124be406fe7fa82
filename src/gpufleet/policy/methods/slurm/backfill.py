"""One cycle of `sched/backfill`. In order of priority, each job starts if that delays no reservation, or gets one."""

import math
from collections import Counter
from collections.abc import Callable, Collection

from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.ledger.slurm.rules import JobRules
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.slurm import SlurmSettings
from gpufleet.policy.methods.slurm.node_space import NodeSpace
from gpufleet.policy.methods.slurm.priority import Multifactor
from gpufleet.policy.methods.slurm.site import SiteFinder
from gpufleet.policy.methods.slurm.will_run import Start, WillRun
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.stages import SET_ASIDE, STARTED, Outcome
from gpufleet.scheduler.view import NodesByCluster, SchedulerView

TryStart = Callable[[Entry, ReservedNodes | None], Outcome]
"""Start the job away from these nodes, if it can."""


class BackfillCycle:
    """Slurm rounds times of day, so times here are on the site's clock."""

    def __init__(self, state: SchedulerView, settings: SlurmSettings, site_of: SiteFinder) -> None:
        self._state, self._settings, self._site_of = state, settings, site_of
        self._now = state.now + state.epoch
        self._spaces: dict[ClusterState, NodeSpace] = {}
        self._will_run: dict[ClusterState, WillRun] = {}
        self._holders: list[tuple[ClusterState, NodeSet, str]] = []
        self._room: dict[tuple[RequestClass, tuple[NodeSet, ...]], bool] = {}  # away from these nodes, until a start
        self._no_plan: set[tuple[JobShape, float]] = set()  # with this time limit, until a start or a reservation
        self._counts: Counter[tuple[object, ...]] = Counter()

    def run(self, jobs: list[Entry], fitting: Collection[RequestClass], try_start: TryStart) -> bool:
        """`fitting` are the classes that have room now. Returns whether it stopped at `bf_max_job_start`."""
        settings, tested, started = self._settings, 0, 0
        # Reservations for the jobs after the last that can start would change nothing, so they are not worked out.
        hopeful = [position for position, entry in enumerate(jobs) if entry.request_class in fitting]
        last = self._last_with_room(jobs, hopeful, 0)
        for position, entry in enumerate(jobs):
            if position > last or tested >= settings.bf_max_job_test:
                break
            limits = self._site_of(entry.job)
            rules = limits.rules.of(entry.job)
            groups = self._groups(entry, rules)
            if any(self._counts[key] >= most for key, most in groups):
                continue
            outcome = try_start(entry, self._reserved_against(entry) if entry.request_class in fitting else None)
            if outcome is SET_ASIDE:
                continue
            if outcome is STARTED:
                self._will_run, self._room = {}, {}
                started += 1
                if started == settings.bf_max_job_start:
                    return True
            if outcome is STARTED or (
                self._may_reserve(entry, rules) and self._reserve(entry, rules, limits.time_limit(entry.job))
            ):
                self._no_plan.clear()
                last = self._last_with_room(jobs, hopeful, position + 1)
            tested += 1
            for key, _ in groups:
                self._counts[key] += 1
        return False

    def _last_with_room(self, jobs: list[Entry], hopeful: list[int], first: int) -> int:
        """The last of these positions from `first` on whose job could start now, or -1. Later ones are dropped."""
        while hopeful and hopeful[-1] >= first:
            if self._has_room(jobs[hopeful[-1]]):
                return hopeful[-1]
            hopeful.pop()
        return -1

    def _has_room(self, entry: Entry) -> bool:
        closed = self._closed_to(entry)
        key = entry.request_class, tuple(closed.values())
        if key not in self._room:
            self._room[key] = self._state.placer.offer(entry, closed) is not None
        return self._room[key]

    def _groups(self, entry: Entry, rules: JobRules) -> list[tuple[tuple[object, ...], int]]:
        """Each group of which only so many jobs are tested in a cycle, and how many."""
        settings, user, partition = self._settings, entry.job.user, rules.partition.name
        groups: list[tuple[tuple[object, ...], int]] = []
        if settings.bf_max_job_part:
            groups.append((("partition", partition), settings.bf_max_job_part))
        if settings.bf_max_job_user:
            groups.append((("user", user), settings.bf_max_job_user))
        if settings.bf_max_job_user_part:
            groups.append((("user", user, partition), settings.bf_max_job_user_part))
        if settings.bf_max_job_assoc:
            groups.append((("association", rules.associations[0].key), settings.bf_max_job_assoc))
        return groups

    def _may_reserve(self, entry: Entry, rules: JobRules) -> bool:
        settings = self._settings
        return (
            "NoReserve" not in rules.qos.flags
            and not 0 < settings.bf_job_part_count_reserve <= self._counts["reserved", rules.partition.name]
            and not (entry.job.array and self._counts["array", entry.job.array] >= settings.bf_max_job_array_resv)
            and may_hold_nodes(self._state, settings, entry)
        )

    def _reserve(self, entry: Entry, rules: JobRules, length: float) -> bool:
        """Returns whether the job would start within the window."""
        if (entry.shape, length) in self._no_plan:
            return False
        shapes = entry.shape.by_type.values() or [entry.shape]
        plans = [
            (plan, each) for shape in shapes for each in shape.options if (plan := self._plan(shape, each, length))
        ]
        if not plans:
            self._no_plan.add((entry.shape, length))
            return False
        start, cluster = min(plans, key=lambda found: found[0].time)
        self._space(cluster).reserve(start.nodes, start.time, start.time + length)
        self._holders.append((cluster, start.nodes, entry.job.id))
        self._counts["reserved", rules.partition.name] += 1
        self._counts["array", entry.job.array] += 1
        return True

    def _plan(self, shape: JobShape, cluster: ClusterState, length: float) -> Start | None:
        """Test from now, and again from each time at which a reservation ends before the start that was found."""
        space, nodes, begin = self._space(cluster), shape.options[cluster], self._now
        horizon = self._now + self._settings.bf_window
        if cluster not in self._will_run:
            self._will_run[cluster] = WillRun(cluster, self._end_of, self._now)
        while begin <= horizon:
            later = space.next_release(nodes, begin, begin + length)
            free = nodes & ~space.reserved(begin, begin + length)
            found = self._will_run[cluster].earliest(shape, free, later or horizon)
            if found is None:
                begin = later or math.inf
            elif space.overlaps(found.nodes, start := max(found.time, begin), start + length):
                begin = start
            else:
                return Start(start, found.nodes)
        return None

    def _closed_to(self, entry: Entry) -> NodesByCluster:
        end = self._now + self._site_of(entry.job).time_limit(entry.job)
        return {cluster: space.reserved(self._now, end) for cluster, space in self._spaces.items()}

    def _reserved_against(self, entry: Entry) -> ReservedNodes | None:
        closed, options = self._closed_to(entry), entry.shape.options
        for cluster, nodes, job in self._holders:
            if nodes & closed[cluster] & options.get(cluster, 0):
                return ReservedNodes(closed, Reason(Cause.RESERVED, other=job))
        return None

    def _space(self, cluster: ClusterState) -> NodeSpace:
        if cluster not in self._spaces:
            self._spaces[cluster] = NodeSpace(self._now, self._settings.bf_window, self._settings.bf_resolution)
        return self._spaces[cluster]

    def _end_of(self, job: str) -> float:
        entry = self._state.entries[job]
        start = entry.since + self._state.epoch if entry.attempt else self._now
        return start + self._site_of(entry.job).time_limit(entry.job)


def may_hold_nodes(state: SchedulerView, settings: SlurmSettings, entry: Entry) -> bool:
    """Whether the job has waited long enough, and has the priority, for others to be kept waiting on its account."""
    if state.now - entry.since < settings.bf_min_age_reserve:
        return False
    order = state.find(Multifactor) if settings.bf_min_prio_reserve else None
    return not order or order.priority(entry) >= settings.bf_min_prio_reserve
