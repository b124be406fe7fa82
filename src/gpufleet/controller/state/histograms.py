"""How long jobs have waited and passes have taken, since this process began."""

from collections.abc import Iterable, Iterator
from itertools import islice

from prometheus_client import Histogram
from prometheus_client.core import Metric

from gpufleet.controller.records import JobRecord
from gpufleet.model.fleet import Queue

MOST_TEAMS = 200  # in a metric's labels, since users can choose their teams' names
_WAITS = (10, 60, 300, 900, 1800, *(hours * 3600 for hours in (1, 2, 4, 8, 24, 72, 168)))
_PASSES = (0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30)


class Histograms:
    """The control loop writes them, and any thread may `collect`."""

    def __init__(self, teams: Iterable[Queue]) -> None:
        self.passes = Histogram("gpufleet_pass_duration_seconds", "Time of a pass.", buckets=_PASSES, registry=None)
        self._waits = Histogram(
            "gpufleet_job_wait_seconds", "Time until a job's first start.", ["team"], buckets=_WAITS, registry=None
        )
        self._of_team = {"": self._waits.labels("(none)")}
        self._of_others = self._waits.labels("(other)")
        self.expect(teams)

    def expect(self, teams: Iterable[Queue]) -> None:
        """Prometheus counts only what is added to a series, so it would miss a wait that began one."""
        for team in islice(teams, MOST_TEAMS):
            self._waits_of(team.name)

    def note_first_start(self, record: JobRecord, start: float) -> None:
        if record.managed:
            eligible = max(record.job.submit_time, (record.report and record.report.eligible) or 0.0)
            self._waits_of(record.job.team).observe(max(start - eligible, 0.0))

    def _waits_of(self, team: str) -> Histogram:
        if team not in self._of_team and len(self._of_team) <= MOST_TEAMS:
            self._of_team[team] = self._waits.labels(team)
        return self._of_team.get(team, self._of_others)

    def collect(self) -> Iterator[Metric]:
        for family in (*self._waits.collect(), *self.passes.collect()):
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
