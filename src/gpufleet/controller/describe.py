"""A record in words and as a view."""

from collections.abc import Sequence

from gpufleet.backends.base import Phase
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record, Run
from gpufleet.controller.views import JobView, SeatView
from gpufleet.model.units import GPU

_NAMES_LISTED = 4


def listed(nodes: Sequence[str]) -> str:
    names = list(dict.fromkeys(nodes))
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")


def where(record: Record, run: Run) -> str:
    if run.rental:
        return f"in {run.rental.quote.cloud.name}, at {run.rental.quote.hourly:g} an hour"
    return f"on {listed([seat.node for seat in run.seats])} of {record.site}"


def reason_of(desk: Desk, record: Record) -> tuple[str, str]:
    """The one main reason why the job is not simply running: its cause, and its sentence."""
    site, run, report = desk.sites.get(record.site), record.run, record.report
    if record.site and site is None:
        return "unreachable", f"its cluster, {record.site}, is no longer in the fleet file"
    if site and site.trouble:
        return "unreachable", f"{record.site} does not answer, and the job is not started anywhere else"
    if record.cancelled_by:
        return "", f"cancelled by {record.cancelled_by}"
    if run and run.imagined:
        return "shadow", f"gpufleet would start it {where(record, run)}"
    if run:
        return "", run.leaving or (report.note if report else "")
    if record.held:
        return "held", (
            "the state was restored from a backup, and the job may have run since. "
            f"If it has not, an administrator can run: gpufleet release {record.id}"
        )
    if desk.disk_full:
        return "held", "the service's disk is full, so no job is started"
    if report and report.phase is Phase.HELD:
        return "held", report.note
    if record.rejected:
        return record.rejected[1].cause.value, str(record.rejected[1])
    if not record.known_as:
        if record.failures:
            return "back-off", f"its start failed, and it is backing off: {record.trouble}"
        return "held", record.trouble or (report.note if report else "")
    entry = desk.scheduler.state.entries.get(record.id)
    if not entry or not (reason := desk.scheduler.reason(record.id)):
        return "behind", "it is behind other jobs"
    if reason.cause is entry.request_class.diagnosis.cause:
        reason = entry.request_class.diagnosis  # the same cause, with newer numbers
    return reason.cause.value, str(reason)


def job_view(desk: Desk, record: Record, ending: tuple[Phase, str, float] | None = None) -> JobView:
    """An `ending` is how the job ended, why and when."""
    job, run = record.job, record.run if record.run and not record.run.imagined else None
    phase, (cause, reason) = (ending[0], ("", ending[1])) if ending else (record.phase, reason_of(desk, record))
    rental = run.rental if run else None
    exact = record.site in desk.sites and desk.sites[record.site].backend.assigns_devices
    renting = rental.quote.cost((ending[2] if ending else desk.now) - rental.start) if rental else 0.0
    return JobView(
        id=job.id,
        name=job.name,
        user=job.user,
        team=job.team,
        phase=phase,
        gpus=job.request.gpus / GPU,
        priority=job.priority,
        checkpointable=job.checkpointable,
        managed=record.managed,
        submitted=record.submission is not None,
        cluster=rental.quote.cloud.name if rental else record.site,
        local_name=record.name,
        seats=tuple(SeatView(seat.node, seat.gpus / GPU, seat.devices * exact) for seat in run.seats) if run else (),
        cause=cause,
        reason=reason,
        submit_time=job.submit_time,
        start_time=record.first_start,
        end_time=ending[2] if ending else None,
        restarts=max(record.runs - 1, 0),
        cost=record.cost + renting,
    )
