"""Applies all the rules to the reports of one poll, and keeps the time from which each job has really waited."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpufleet.backends.base import JobReport, Phase
from gpufleet.backends.slurm.client.cluster import Reservation, SlurmCluster
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.rules.reservations import ComingReservations
from gpufleet.backends.slurm.rules.ruling import Ruling
from gpufleet.backends.slurm.rules.throttles import ArrayThrottles
from gpufleet.backends.slurm.rules.verdicts import Verdicts

_ACTIVE = (Phase.STARTING, Phase.RUNNING)
_Changes = tuple[tuple[Ruling, ...], bool, int]  # to a report: its rulings, `declined` and `eligible`


class RuleChecker:
    def __init__(self, commands: Commands) -> None:
        self.verdicts, self._throttles = Verdicts(), ArrayThrottles(commands)
        self._not_eligible: set[str] = set()
        self._eligible: dict[str, int] = {}  # since when, for the jobs that were seen not to be
        self._known: dict[str, tuple[JobReport, _Changes, JobReport]] = {}  # a long queue hardly changes in a poll

    def eligible(self, name: str) -> int:
        return self._eligible.get(name, 0)

    def apply(
        self,
        jobs: Mapping[str, QueuedJob],
        reports: Mapping[str, JobReport],
        cluster: SlurmCluster,
        reservations: Sequence[Reservation],
        now: float,
    ) -> dict[str, JobReport]:
        """`jobs` and `reports` have the same keys."""
        waiting = [jobs[name] for name, report in reports.items() if report.phase is Phase.WAITING]
        active = (jobs[name] for name, report in reports.items() if report.phase in _ACTIVE)
        throttled = dict(self._throttles.rulings(waiting, active))
        self._note_eligible(jobs, reports, throttled, now)
        waiting = [job for job in waiting if job.name not in throttled]
        rulings: dict[str, tuple[Ruling, ...]] = {name: (ruling,) for name, ruling in throttled.items()}
        coming = ComingReservations(reservations, now)
        for job in waiting if reservations else ():
            if reserved := coming.ruling(job.row):
                rulings[job.name] = (reserved,)
        for name, ruling in self.verdicts.rulings(jobs, reports, waiting, now):
            rulings[name] = (*rulings.get(name, ()), ruling)

        changed, known = dict(reports), {}
        for name in rulings.keys() | self._eligible.keys() | self.verdicts.declined:
            report = reports[name]
            changes = rulings.get(name, ()), name in self.verdicts.declined, self.eligible(name)
            last = self._known.get(name)
            if not last or last[0] is not report or last[1] != changes:
                last = report, changes, _changed(report, changes, cluster)
            known[name], changed[name] = last, last[2]
        self._known = known
        return changed

    def _note_eligible(
        self,
        jobs: Mapping[str, QueuedJob],
        reports: Mapping[str, JobReport],
        throttled: Mapping[str, Ruling],
        now: float,
    ) -> None:
        """As in Slurm, a job is not eligible while it is held, depends on others or is beyond its array's throttle."""
        held = (jobs[name] for name, report in reports.items() if report.phase is Phase.HELD and report.declined)
        not_eligible = throttled.keys() | {job.name for job in held if job.row.dependency or job.row.held}
        self._eligible = {name: time for name, time in self._eligible.items() if name in jobs}
        for name in self._not_eligible - not_eligible:
            if name in jobs and jobs[name].row.restarts == "0":
                self._eligible[name] = int(now)
        self._not_eligible = not_eligible


def _changed(report: JobReport, changes: _Changes, cluster: SlurmCluster) -> JobReport:
    rulings, declined, eligible = changes
    for ruling in rulings:
        if report.phase is Phase.WAITING:
            report = ruling.apply(report, cluster)
    latest = max(report.eligible or 0, eligible) or None
    return replace(report, declined=report.declined or declined, eligible=latest)
