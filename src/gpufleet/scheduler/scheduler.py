"""The scheduling pass: events and the time go in, decisions come out."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from gpufleet.chip.model.workload import Workload
from gpufleet.ledger.ledger import Ledger
from gpufleet.model.decisions import Decision, WakeAt
from gpufleet.model.events import Event
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.reason import BUDGET_WAITS, Cause, Reason
from gpufleet.model.speeds import Speeds
from gpufleet.scheduler.classifier import JobClassifier
from gpufleet.scheduler.events import EventHandler
from gpufleet.scheduler.features.base import SchedulerParts
from gpufleet.scheduler.features.dependencies import Dependencies
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.jobs.queue import RequestClass
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.jobs.states import RUNNING, WAITING
from gpufleet.scheduler.lifecycle import JobLifecycle
from gpufleet.scheduler.nominations import Nominations
from gpufleet.scheduler.placement.placer import PolicyPlacer
from gpufleet.scheduler.plugin_set import PluginSet, Stages
from gpufleet.scheduler.queue_scheduler import QueueScheduler
from gpufleet.scheduler.view import SchedulerOptions, SchedulerView
from gpufleet.scheduler.wait_queues import WaitQueues


class Scheduler:
    """One policy on one fleet. It has no clock and does no I/O: a driver calls `step` and acts on the result."""

    def __init__(
        self,
        fleet: Fleet,
        stages: Stages,
        options: SchedulerOptions | None = None,
        profiles: Mapping[str, Workload] | None = None,
        speeds: Speeds | None = None,
    ) -> None:
        self.options, self.profiles = options or SchedulerOptions(), profiles or {}
        self.stages = stages
        self.state = state = SchedulerView(Ledger(fleet), stages.estimate, self.options, speeds)
        if speeds:
            stages.estimate.use_speeds(speeds)
        self._hooks, self._decisions, self._wake_at = Hooks(), list[Decision](), math.inf
        hooks, decisions, ledger = self._hooks, self._decisions, state.ledger

        state.placer = placer = PolicyPlacer(ledger, hooks, stages.cluster, stages.place, stages.network)
        self.queues = queues = WaitQueues(stages.order, self.options.routing, hooks, decisions)
        jobs = JobLifecycle(state, queues, hooks, decisions)
        self._nominations = Nominations(state, jobs, decisions)
        self._queue_scheduler = QueueScheduler(stages.walk, ledger, queues, placer, jobs, hooks)
        parts = SchedulerParts(jobs, queues, placer, self._nominations, self._queue_scheduler, decisions)
        self._plugins = PluginSet(state, hooks, parts, stages, self.profiles, self.options.learns)
        self._plugins.install()
        state.classifier = self._classifier = JobClassifier(state, queues, stages.network)
        self._events = EventHandler(state, hooks, parts, self._classifier, self._plugins, stages.network)

    def step(self, now: float, events: Iterable[Event] = ()) -> list[Decision]:
        hooks, queues = self._hooks, self.queues
        # 1. Take in what has happened.
        self.apply(now, events)
        # 2. Start the nominated jobs whose nodes have been cleared.
        if self.state.plans:
            self._nominations.start_ready_jobs()
        if hooks.before_scheduling:
            hooks.before_scheduling()
        # 3. Walk each queue in which something changed.
        changed, queues.changed = queues.changed, {}
        for queue in changed:
            if queue.heads:
                self._queue_scheduler.schedule(queue)
        # 4. Let the features act on what is left.
        if hooks.after_scheduling:
            hooks.after_scheduling(bool(changed))
        if hooks.update_speeds:
            hooks.update_speeds()
        # 5. Say what was decided, who is left waiting, and when to look again.
        return self._take_decisions()

    def apply(self, now: float, events: Iterable[Event]) -> None:
        """Take in events without scheduling. Whatever they lead to comes out of the next `step`."""
        self.state.now = now
        if self._hooks.before_events:
            self._hooks.before_events()
        handlers = self._events.by_type
        for event in events:
            handlers[type(event)](event)

    def _take_decisions(self) -> list[Decision]:
        if self.queues.joined:
            self.queues.report_joined()
        time = self._hooks.next_wake() if self._hooks.next_wake else math.inf
        if self.state.plans:
            ready_at = min([plan.ready_at for plan in self.state.plans])
            time = min(time, ready_at)
            if ready_at == self._wake_at == self.state.now:  # the driver has used that request up for this pass
                self._wake_at = math.inf
        decisions = self._decisions.copy()
        self._decisions.clear()
        if time != self._wake_at:
            self._wake_at = time
            decisions.append(WakeAt(time))
        return decisions

    # Questions, which change no decision.

    def reason(self, job: str) -> Reason | None:
        """Why this job waits, or None if it does not."""
        if (dependencies := self.state.find(Dependencies)) and job in dependencies:
            return dependencies.reason(job)
        entry = self.state.entries[job]
        if entry.state is WAITING:
            reason = entry.request_class.reason
            if reason and reason.cause in BUDGET_WAITS:  # its amounts change with every start
                return self.state.placer.limit_reached(entry) or reason
            return reason
        return None if entry.state is RUNNING else Reason(Cause.DRAINING)

    def refusal(self, job: Job) -> Reason | None:
        """Why this job would be rejected if it were submitted."""
        found = self._events.class_for(job)
        return found if isinstance(found, Reason) else None

    def jobs_ahead(self, job: str, limit: int | None = None) -> list[str]:
        """Those before this one in its queue, or the first `limit` of them."""
        queue, count = self.state.entries[job].request_class.queue, self.count_ahead(job)
        ahead = islice(queue.in_order(queue.classes), count if limit is None else min(count, limit))
        return [entry.job.id for entry in ahead]

    def count_ahead(self, job: str) -> int:
        entry = self.state.entries[job]
        return entry.request_class.queue.count_before(entry) if entry.state is WAITING else 0

    # What it has learned.

    def save(self) -> dict[str, Any]:
        """What the stages have learned, such as fair share and the delay budget, as JSON values."""
        return self._plugins.save()

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take up what another scheduler saved, with this or another policy. `apply` must have set the time."""
        self._plugins.restore(saved)

    def learn_from(self, job: Job, duration: float | None, counts_as_demand: bool = True) -> None:
        """A job that ended before this scheduler knew of it. It has a `duration` if it finished."""
        if duration is not None:
            self.state.estimator.learn(replace(job, id=""), duration)
        if counts_as_demand and isinstance(found := self._classifier.class_for(job), RequestClass):
            self.state.demand.count(found.shape)

    def fix_demand(self, counts: Mapping[Request, int]) -> None:
        """Give the mix of jobs in advance. Only a snapshot and the packing experiment may."""
        mix: Counter[JobShape] = Counter()
        for request, count in counts.items():
            job = Job("", 0.0, request, cluster=next(iter(request.clusters), ""))
            if isinstance(found := self._classifier.class_for(job), RequestClass):
                mix[found.shape] += count
        self.state.demand.fix(mix)
