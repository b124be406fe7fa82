"""One job as its user sees it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from gpufleet.backends.base import Phase, PlacedTask
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.outbox import DISK_FULL
from gpufleet.controller.views import JobExplanation, JobView, TaskView
from gpufleet.controller.wording import where
from gpufleet.model.units import GPU
from gpufleet.scheduler.scheduler import Scheduler

Ending = tuple[Phase, str, float]
"""How a job ended, why and when."""


def reason_of(state: ControllerState, record: JobRecord) -> tuple[str, str]:
    """The main reason why the job is not simply running: its cause, and its sentence."""
    worker, run, report = state.workers.get(record.cluster), record.run, record.report
    note = report.note if report else ""
    if worker and worker.error:
        return "unreachable", f"{record.cluster} does not answer, and the job is not started anywhere else"
    if record.cancelled_by:
        return "", f"cancelled by {record.cancelled_by}"
    if run and not record.real_run:
        return "shadow", f"gpufleet would start it {where(record.cluster, run.tasks, run.rental)}"
    if run:
        return "", run.eviction.reason if run.eviction else note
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
        return record.rejected[1].cause.value, str(record.rejected[1])
    if record.scheduled_as:
        return queue_reason(state.scheduler, record.id)
    if record.failures:
        return "back-off", f"its start failed, and it is backing off: {record.last_error}"
    return "held", record.last_error or note


def queue_reason(scheduler: Scheduler, job: str) -> tuple[str, str]:
    entry = scheduler.state.entries.get(job)
    if not entry or not (reason := scheduler.reason(job)):
        return "behind", "it is behind other jobs"
    if reason.cause is entry.request_class.diagnosis.cause:
        reason = entry.request_class.diagnosis  # the same cause, with newer numbers
    return reason.cause.value, str(reason)


def job_view(state: ControllerState, record: JobRecord, ending: Ending | None = None) -> JobView:
    return snapshot_job(state, record, ending)()


def snapshot_job(state: ControllerState, record: JobRecord, ending: Ending | None = None) -> Callable[[], JobView]:
    """Copies what can change. The function that it returns builds the view, and needs no lock."""
    job, run, worker, name = record.job, record.real_run, state.workers.get(record.cluster), record.name
    phase, (cause, reason) = (ending[0], ("", ending[1])) if ending else (record.phase, reason_of(state, record))
    tasks, rental = (run.tasks, run.rental) if run else ((), None)
    cluster, end = rental.quote.cloud.name if rental else record.cluster, ending[2] if ending else None
    cost = record.cost + (rental.bill(end or state.now).cost if rental else 0.0)
    managed, start, runs = record.managed, record.first_start, record.runs
    return lambda: JobView(
        id=job.id,
        name=job.name,
        user=job.user,
        team=job.team,
        phase=phase,
        gpus=job.request.gpus / GPU,
        priority=job.priority,
        checkpointable=job.checkpointable,
        managed=managed,
        submitted=record.submission is not None,
        cluster=cluster,
        local_name=name,
        seats=task_views(tasks, bool(worker and worker.backend.assigns_devices)),
        cause=cause,
        reason=reason,
        submit_time=job.submit_time,
        start_time=start,
        end_time=end,
        restarts=max(runs - 1, 0),
        cost=cost,
    )


def task_views(tasks: Iterable[PlacedTask], with_devices: bool) -> tuple[TaskView, ...]:
    return tuple(TaskView(task.node, task.gpus / GPU, task.devices if with_devices else ()) for task in tasks)


def explain(state: ControllerState, record: JobRecord) -> JobExplanation:
    """Without the job's events, and without the expected start of a job that waits."""
    view, run = job_view(state, record), record.run
    if run and view.phase is Phase.STARTING:
        reason = view.reason or f"it starts {where(record.cluster, run.tasks, run.rental)}"
        view = replace(view, reason=reason, expected_start=max(run.since, state.now))
    return JobExplanation(view, tuple(state.scheduler.jobs_ahead(record.id)) if record.id in state.entries else ())
