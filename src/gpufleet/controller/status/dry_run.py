"""What would happen to a job if it were submitted. The job is given to a copy of the scheduler."""

from dataclasses import replace

from gpufleet.backends.base import Phase
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.closed_nodes import awaited_in_words
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.node_index import placed_tasks
from gpufleet.controller.status.jobs import job_view, queue_reason, task_views, with_jobs_ahead, with_starts
from gpufleet.controller.views import JobExplanation
from gpufleet.controller.wording import where
from gpufleet.model.decisions import Reject, Repartition
from gpufleet.model.events import Submitted
from gpufleet.model.units import GPU
from gpufleet.scheduler.snapshot import Snapshot
from gpufleet.scheduler.starts.expected import ExpectedStarts, StartRange, fields_of


class DryRun:
    """Only making it needs the controller's lock."""

    def __init__(self, state: ControllerState, record: JobRecord) -> None:
        self._job, self._view = state.constrained(record), job_view(state, record)
        self._snapshot, self._workers = Snapshot(state.scheduler, state.now), state.workers
        self._past_waits, self._closed = state.starts.save(), state.nodes.closed.copy()
        self._currency = state.currency

    def explain(self) -> JobExplanation:
        job, view, now, scheduler = self._job, self._view, self._snapshot.now, self._snapshot.scheduler()
        for decision in scheduler.step(now, [Submitted(job)]):
            if isinstance(decision, Repartition) and decision.job == job.id:
                view = replace(view, share=decision.to.share / GPU, share_memory=decision.to.memory)
            if isinstance(decision, Reject) and decision.job == job.id:
                cause, reason = decision.reason.cause.value, str(decision.reason)
                return JobExplanation(replace(view, phase=Phase.HELD, cause=cause, reason=reason), ())
        ledger, entry = scheduler.state.ledger, scheduler.state.entries[job.id]
        if not entry.attempt:
            cause, why = queue_reason(scheduler, job.id)
            reason = "; ".join(filter(None, [str(why), awaited_in_words(entry, ledger, self._closed)]))
            starts = ExpectedStarts(scheduler.state)
            starts.restore(self._past_waits)
            [view] = with_starts([replace(view, cause=cause, reason=reason)], starts, now)
            return with_jobs_ahead(scheduler, view)
        tasks, rental = placed_tasks(ledger, entry.allocation.tasks), entry.allocation.rental
        cluster = rental.quote.cloud.name if rental else ledger.cluster_of(entry.allocation).name
        view = replace(
            view,
            phase=Phase.STARTING,
            cluster=cluster,
            seats=task_views(tasks, not rental and self._workers[cluster].backend.assigns_devices),
            cause="",
            reason=f"it starts {where(cluster, tasks, rental, self._currency)}",
            cost=rental.bill(now).cost if rental else 0.0,
            **fields_of(StartRange.at(max(entry.since, now))),
        )
        return JobExplanation(view, ())
