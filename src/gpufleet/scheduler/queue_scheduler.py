"""Walks one queue, and tries to start each job that the walk comes to."""

from gpufleet.ledger.ledger import Ledger
from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.lifecycle import JobLifecycle
from gpufleet.scheduler.placement.diagnose import why_not_now
from gpufleet.scheduler.placement.placer import PolicyPlacer
from gpufleet.scheduler.placement.rules import unmet_rule
from gpufleet.scheduler.stages import BLOCKED, PASSED_OVER, SET_ASIDE, STARTED, Outcome, QueueTraversal
from gpufleet.scheduler.wait_queues import WaitQueues


class QueueScheduler:
    def __init__(
        self,
        walk: QueueTraversal,
        ledger: Ledger,
        queues: WaitQueues,
        placer: PolicyPlacer,
        jobs: JobLifecycle,
        hooks: Hooks,
    ) -> None:
        self._walk, self._ledger, self._queues = walk, ledger, queues
        self._placer, self._jobs, self._hooks = placer, jobs, hooks

    def schedule(self, queue: WaitQueue) -> None:
        if queue is self._queues.cloud_only:
            return
        if self._hooks.before_queue:
            self._hooks.before_queue(queue)
        blocker = self._walk.walk(queue, self._try_start)
        if blocker and len(queue.not_behind) > 1:
            self._report_behind(queue, blocker)

    def _try_start(self, entry: Entry) -> Outcome:
        """Start the job if it fits; else let a feature find it a way; else say why it waits."""
        hooks, request_class = self._hooks, entry.request_class
        if hooks.check_limits and (limit := hooks.check_limits(entry)):
            if hooks.on_over_limit and hooks.on_over_limit(entry):
                return STARTED
            self._queues.set_reason(request_class, limit)
            return SET_ASIDE

        epoch = request_class.queue.epoch
        if request_class.stuck_at != epoch and (offer := self._placer.offer(entry)):
            reserved = hooks.reserved_against(entry) if hooks.reserved_against else None
            if reserved and not (offer := self._placer.offer(entry, reserved.nodes)):
                if hooks.on_only_reserved_room and hooks.on_only_reserved_room(entry):
                    return STARTED
                self._queues.set_reason(request_class, reserved.reason)
                return PASSED_OVER
            self._jobs.start(entry, offer[1])
            return STARTED

        if hooks.on_no_room and hooks.on_no_room(entry):
            return STARTED
        if entry.shape.has_rules and (unmet := unmet_rule(entry.shape, with_room=False)):
            request_class.stuck_at, request_class.diagnosis = epoch, unmet
            self._queues.set_reason(request_class, unmet)
            return SET_ASIDE  # no room that it could wait for would help it
        if hooks.on_blocked:
            hooks.on_blocked(entry)
        if request_class.stuck_at != epoch:
            request_class.stuck_at, request_class.diagnosis = epoch, why_not_now(entry.shape, self._ledger)
        self._queues.set_reason(request_class, request_class.diagnosis)
        return BLOCKED

    def _report_behind(self, queue: WaitQueue, blocker: Entry) -> None:
        behind, classes = Reason(Cause.BEHIND, other=blocker.job.id), queue.not_behind
        queue.not_behind = {blocker.request_class: None}
        for each in classes:
            if each.keys and each is not blocker.request_class:
                self._queues.set_reason(each, self._placer.limit_reached(each.keys[0][-1]) or behind)
