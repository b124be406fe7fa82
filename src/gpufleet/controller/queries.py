"""When jobs will start. The policy is run forward on a copy of the pass, so the real one is held up only briefly."""

import copy
from dataclasses import replace

from gpufleet.backends.base import Phase
from gpufleet.controller.describe import job_view, where
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record, Run
from gpufleet.controller.views import Happening, JobView, Why
from gpufleet.model.decisions import Reject
from gpufleet.model.errors import InputError
from gpufleet.model.events import Submitted
from gpufleet.scheduler.forecast import Snapshot
from gpufleet.scheduler.jobs.states import RUNNING

_STORY = 100


def trial_desk(desk: Desk, record: Record) -> Desk:
    """A stand-in for the desk, whose pass is a copy that has been given this job."""
    trial = copy.copy(desk)
    trial.scheduler, job = Snapshot(desk.scheduler, desk.now).scheduler(), desk.as_the_pass_sees(record)
    record.known_as = job
    for decision in trial.scheduler.step(desk.now, [Submitted(job)]):
        if isinstance(decision, Reject) and decision.job == job.id:
            record.known_as, record.rejected = None, (job, decision.reason)
    if (entry := trial.scheduler.state.entries.get(job.id)) and entry.state is RUNNING:
        tasks = entry.allocation.tasks
        record.run = Run(desk.atlas.seats_of(tasks), entry.since, entry.allocation.rental)
        record.site = desk.atlas.places[tasks[0].node][0] if tasks else ""
    return trial


def refuse_if_hopeless(desk: Desk, record: Record) -> None:
    """A cluster that has never answered may yet turn out to have room."""
    heard = all(desk.sites[site].report for site in record.asks)
    if heard and (refusal := desk.scheduler.refusal(desk.as_the_pass_sees(record))):
        raise InputError(f"The job {refusal}.")


def why_of(desk: Desk, record: Record) -> Why:
    """All but the expected start of a job that waits."""
    view = job_view(desk, record)
    ahead = desk.scheduler.jobs_ahead(record.id) if record.id in desk.scheduler.state.entries else []
    if record.run and view.phase is Phase.STARTING:
        reason = view.reason or f"it starts {where(record, record.run)}"
        view = replace(view, reason=reason, expected_start=max(record.run.since, desk.now))
    return Why(view, tuple(ahead), _story(desk, view))


def why_ended(desk: Desk, view: JobView) -> Why:
    return Why(view, (), _story(desk, view))


def _story(desk: Desk, view: JobView) -> tuple[Happening, ...]:
    """Without that of an earlier job of the same name."""
    return tuple(each for each in desk.journal.happenings(_STORY, view.id)[::-1] if each.time >= view.submit_time)
