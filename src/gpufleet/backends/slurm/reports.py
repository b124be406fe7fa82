"""A job in Slurm's queue or accounts, as the driver wants to hear of it."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

from gpufleet.backends.base import JobReport, JobSpec, Phase, PlacedTask
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.slurm.asking import Demand, ask_of, demand_of
from gpufleet.backends.slurm.commands import Commands
from gpufleet.backends.slurm.deadlines import own_limit
from gpufleet.backends.slurm.marks import Wishes
from gpufleet.backends.slurm.needs import Needs, needs_of
from gpufleet.backends.slurm.queue import Row
from gpufleet.backends.slurm.receipts import Receipt
from gpufleet.backends.slurm.seats import Seating
from gpufleet.backends.slurm.site import Site
from gpufleet.backends.slurm.standing import Standing
from gpufleet.model.job import Job, Request

ENDINGS = {
    "COMPLETED": Phase.SUCCEEDED,
    **dict.fromkeys(("CANCELLED", "REVOKED"), Phase.CANCELLED),
    **dict.fromkeys(
        ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE", "PREEMPTED", "LAUNCH_FAILED"),
        Phase.FAILED,
    ),
}
_ORDINARY_REASONS = ("None", "JobHeldAdmin", "JobHeldUser", "job requeued in held state")


class Reporter:
    """For one `Site`, since what a request comes to depends on the nodes."""

    def __init__(self, site: Site, seating: Seating, shadow: bool) -> None:
        self.site, self._seating, self._shadow = site, seating, shadow
        # A long queue has few kinds of job.
        self._demand_of = lru_cache(maxsize=4096)(partial(demand_of, site=site))

    def report(self, job: Standing, managed: bool, excluded: str, lead: int) -> JobReport:
        row, wishes = job.row, job.wishes or Wishes()
        try:
            needs = needs_of(row, excluded, job.mark.pin if job.mark else None)
            demand = self._demand_of(needs, Wishes(wishes.words))
        except ValueError as error:  # one odd job must not hide all the others
            needs, demand = Needs(), Demand(Request.simple(0), frozenset(), frozenset(), f"what it asks for ({error})")
        ask = ask_of(demand, wishes, _job_of(job, demand.request), self.site, row.can_requeue, lead)
        if row.pending:
            phase, note = self._waiting(job, demand, managed)
            left = _time(row.submitted) if row.restarts != "0" else None  # a requeue sets this anew
            return JobReport(ask, phase, managed=managed, note=note, ended=left)
        started = _time(row.started) if row.nodes else None
        if ending := ENDINGS.get(row.state):
            return JobReport(ask, ending, (), managed, _outcome(row.state, row.exit_code), started, _time(row.ended))
        seats = self._seating.of(row, needs, self.site)
        return JobReport(ask, self._holding(row, seats), seats, managed, started=started)

    def _waiting(self, job: Standing, demand: Demand, managed: bool) -> tuple[Phase, str]:
        row = job.row
        said = "" if row.reason in _ORDINARY_REASONS else f"Slurm says: {row.reason}"
        if not managed:
            return Phase.HELD, "Slurm's own scheduler has it, since it was handed back or was not submitted with --hold"
        if job.mark and not row.held and not self._shadow:
            return Phase.STARTING, said
        if why := self._why_held(job, demand):
            return Phase.HELD, why
        return Phase.WAITING, said

    def _why_held(self, job: Standing, demand: Demand) -> str:
        row = job.row
        if demand.unsupported:
            return f"gpufleet does not implement {demand.unsupported}"
        if job.wishes and job.wishes.fault:
            return job.wishes.fault
        if row.dependency:
            return f"it depends on other Slurm jobs: {row.dependency}"
        if row.restarts == "0" and (begin := _time(row.eligible) or 0) > time.time():
            return f"its --begin is {datetime.fromtimestamp(begin, UTC):%Y-%m-%d %H:%M:%S} UTC"
        partitions = [self.site.layout.partitions.get(name) for name in job.partitions.split(",")]
        if not any(partition and partition.open for partition in partitions):
            return f"its partition, {job.partitions}, is not up"
        if (job.is_offered or job.delivery) and not self._shadow:
            return "gpufleet has yet to take it over, for which it must be one of Slurm's administrators"
        if row.held and not job.mark:
            return "its user holds it in Slurm" if row.reason == "JobHeldUser" else "an administrator holds it in Slurm"
        return ""

    def _holding(self, row: Row, seats: tuple[PlacedTask, ...]) -> Phase:
        if row.state in ("COMPLETING", "STAGE_OUT"):
            return Phase.STOPPING
        # Owned nodes that are waking from power saving are already the job's. A suspended job keeps its GPUs.
        booting = row.state == "CONFIGURING" and not any(seat.node in self.site.owned_nodes for seat in seats)
        return Phase.STARTING if booting else Phase.RUNNING


def report_forgotten(commands: Commands, name: str, receipt: Receipt) -> JobReport:
    """A job that ended, and left the queue, while we were not looking."""
    ask = JobSpec(Job(name, 0.0, Request.simple(0), user=receipt.user))
    with suppress(RefusedError, UnreachableError):
        columns = "--format=JobID,User,State,Start,End"
        text = commands.run("sacct", "--allocations", "--noheader", "--parsable2", f"--jobs={receipt.id}", columns)
        for job, user, state, start, end in (line.split("|") for line in text.splitlines()):
            if Receipt(job, user) == receipt and (ending := ENDINGS.get(state := state.partition(" ")[0])):
                return JobReport(ask, ending, note=_outcome(state), started=_time(start), ended=_time(end))
    return JobReport(ask, Phase.FAILED, note=f"Slurm job {receipt.id} has ended, and Slurm no longer knows how")


def _job_of(job: Standing, request: Request) -> Job:
    row = job.row
    return Job(
        job.name,
        _time(row.submitted) or 0.0,
        request,
        user=row.user,
        team=row.account,
        name=row.name,
        priority=-int(row.nice or 0),  # Slurm lets only an administrator go below 0
        time_limit=own_limit(row, job.mark.pin if job.mark else None),
    )


def _outcome(state: str, wait_status: str = "") -> str:
    if ENDINGS[state] is not Phase.FAILED:
        return ""
    status, signal = divmod(int(wait_status), 256) if wait_status.isdigit() else (0, 0)
    how = f"exit status {status}" if status else f"signal {signal & 127}" if signal else ""
    return f"Slurm says: {state}" + (f", {how}" if how and state == "FAILED" else "")


def _time(text: str) -> float | None:
    return float(text) if text.isdigit() else None
