"""One job as its user sees it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpufleet.backends.base import Phase, PlacedTask
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.outbox import DISK_FULL
from gpufleet.controller.views import JobExplanation, JobView, TaskView
from gpufleet.controller.wording import where
from gpufleet.model.reason import Reason
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.starts.expected import ExpectedStarts, StartRange, fields_of

_MOST_AHEAD = 1000

Ending = tuple[Phase, str, float]
"""How a job ended, why and when."""


def reason_of(state: ControllerState, record: JobRecord) -> tuple[str, str]:
    """The main reason why the job is not simply running: its cause, and its sentence."""
    cause, why = unworded_reason_of(state, record)
    return cause, str(why)


def unworded_reason_of(state: ControllerState, record: JobRecord) -> tuple[str, Reason | str]:
    """For those who only count causes, since wording a reason takes most of the time."""
    worker, run, report = state.workers.get(record.cluster), record.run, record.report
    note = report.note if report else ""
    if worker and worker.error:
        return "unreachable", f"{record.cluster} does not answer, and the job is not started anywhere else"
    if record.cancelled_by:
        return "", f"cancelled by {record.cancelled_by}"
    if run and not record.real_run:
        return "shadow", f"gpufleet would start it {where(record.cluster, run.tasks, run.rental, state.currency)}"
    if run:
        return "", run.eviction.reason if run.eviction else note or run.rerouted
    if record.held:
        return "held", (
            "the state was restored from a backup, and the job may have run since. "
            f"If it has not, an administrator can run: gpufleet release {record.id}"
        )
    if state.disk_full:
        return "held", f"{DISK_FULL}, so no job is started"
    if report and report.phase is Phase.HELD:
        return "held", note
    if record.rejected:
        return record.rejected[1].cause.value, record.rejected[1]
    if record.scheduled_as:
        return queue_reason(state.scheduler, record.id)
    if record.failures:
        return "back-off", f"its start failed, and it is backing off: {record.last_error}"
    return "held", record.last_error or note


def queue_reason(scheduler: Scheduler, job: str) -> tuple[str, Reason | str]:
    entry = scheduler.state.entries.get(job)
    if not entry or not (reason := scheduler.reason(job)):
        return "behind", "it is behind other jobs"
    if reason.cause is entry.request_class.diagnosis.cause:
        reason = entry.request_class.diagnosis  # the same cause, with newer numbers
    return reason.cause.value, reason


def job_view(state: ControllerState, record: JobRecord, ending: Ending | None = None) -> JobView:
    return JobSnapshot(state, record, ending).view()


class JobSnapshot:
    """Making it copies what can change, and needs the controller's lock. `view` does not."""

    def __init__(self, state: ControllerState, record: JobRecord, ending: Ending | None = None) -> None:
        run, self._worker = record.real_run, state.workers.get(record.cluster)
        self._record, self._job, self._managed = record, record.job, record.managed
        self._phase = ending[0] if ending else record.phase
        self._end = ending[2] if ending else None
        self._cause, self._reason = ("", ending[1]) if ending else reason_of(state, record)
        if self._phase is Phase.WAITING and record.scheduled_as and not record.run and self._cause != "unreachable":
            more = state.closed_nodes.awaited_by(record.id), record.report.note if record.report else ""
            self._reason = "; ".join(filter(None, [self._reason, *more]))
        self._tasks, rental = (run.tasks, run.rental) if run else ((), None)
        self._cluster = rental.quote.cloud.name if rental else record.cluster
        self._cost = record.cost + (rental.bill(self._end or state.now).cost if rental else 0.0)
        self._start, self._runs = record.first_start, record.runs - record.failed_runs
        self._saved_at, self._lost = run.saved_at if run else None, record.lost
        self._share = run.share if run else None
        self._speeds = state.speeds.learned_ratios(record) if state.speeds else {}
        self._eligible = record.report.eligible if record.report else None

    def view(self) -> JobView:
        job, share = self._job, self._share
        return JobView(
            id=job.id,
            name=job.name,
            user=job.user,
            team=job.team,
            phase=self._phase,
            gpus=job.request.gpus / GPU,
            priority=job.priority,
            checkpointable=job.checkpointable,
            managed=self._managed,
            submitted=self._record.submission is not None,
            cluster=self._cluster,
            local_name=self._record.name,
            seats=task_views(self._tasks, bool(self._worker and self._worker.backend.assigns_devices)),
            cause=self._cause,
            reason=self._reason,
            submit_time=job.submit_time,
            start_time=self._start,
            end_time=self._end,
            restarts=max(self._runs - 1, 0),
            cost=self._cost,
            periodic=job.periodic,
            saved_at=self._saved_at,
            lost_seconds=self._lost,
            eligible_time=self._eligible,
            profile=job.profile,
            learned_speeds=self._speeds or None,
            share=share.share / GPU if share else None,
            share_memory=share.memory if share else None,
            mig_profile=share.instance.profile if share and share.instance else "",
        )


def task_views(tasks: Iterable[PlacedTask], with_devices: bool) -> tuple[TaskView, ...]:
    return tuple(TaskView(task.node, task.gpus / GPU, task.devices if with_devices else ()) for task in tasks)


def with_starts(views: Sequence[JobView], starts: ExpectedStarts, now: float) -> list[JobView]:
    ranges = starts.ranges([view.id for view in views if view.phase is Phase.WAITING], now)
    return [replace(view, **fields_of(ranges[view.id])) if view.id in ranges else view for view in views]


def explain(state: ControllerState, record: JobRecord, order: Sequence[Entry] = ()) -> JobExplanation:
    """Without the job's events."""
    [view], run = with_starts([job_view(state, record)], state.starts, state.now), record.run
    if run and view.phase is Phase.STARTING:
        reason = view.reason or f"it starts {where(record.cluster, run.tasks, run.rental, state.currency)}"
        view = replace(view, reason=reason, **fields_of(StartRange.at(max(run.since, state.now))))
    if not (entry := state.entries.get(record.id)) or entry.state is not WAITING:
        return JobExplanation(view, ())
    # The jobs that only a cloud can take are listed last, but wait behind no others.
    if entry in order and entry.request_class.queue is not state.scheduler.queues.cloud_only:
        count = order.index(entry)
        return JobExplanation(view, tuple(each.job.id for each in order[: min(count, _MOST_AHEAD)]), ahead_count=count)
    return with_jobs_ahead(state.scheduler, view)


def with_jobs_ahead(scheduler: Scheduler, view: JobView) -> JobExplanation:
    ahead = tuple(scheduler.jobs_ahead(view.id, _MOST_AHEAD))
    return JobExplanation(view, ahead, ahead_count=scheduler.count_ahead(view.id))
