"""What each team held and waited for over time.

Each sample is added to the current period of every span, and a span keeps only its own periods. So the table does not
grow with time.
"""

from collections.abc import Iterable
from typing import Literal

from gpufleet.controller.storage.database import Database
from gpufleet.controller.views import TeamView

SECONDS_BETWEEN_SAMPLES = 60

Span = Literal["hour", "day", "week", "month"]
Series = list[float | None]

# The seconds in a period, and the number of periods.
_SPANS: dict[Span, tuple[int, int]] = {"hour": (60, 60), "day": (900, 96), "week": (7200, 84), "month": (28800, 90)}
_EVERY_SAMPLE = ""  # a row with no team counts the samples, since an idle team has no row
_ADD = """INSERT INTO team_samples VALUES (?, ?, ?, 1, ?, ?, ?) ON CONFLICT (step, team, period) DO UPDATE SET
    samples = samples + 1, held = held + excluded.held, waiting = waiting + excluded.waiting,
    quota = quota + excluded.quota"""


def add_sample(database: Database, now: float, teams: Iterable[TeamView]) -> None:
    amounts = {team.name: (team.gpus, team.waiting_gpus, team.quota) for team in teams}
    rows = {name: each for name, each in amounts.items() if any(each)} | {_EVERY_SAMPLE: (0, 0, 0)}
    with database.transaction() as db:
        for step, periods in _SPANS.values():
            period = int(now // step)
            db.executemany(_ADD, ((step, name, period, *each) for name, each in rows.items()))
            db.execute("DELETE FROM team_samples WHERE step = ? AND period <= ?", (step, period - periods))


class TeamSamples:
    """The span that ends now."""

    def __init__(self, database: Database, span: Span, now: float) -> None:
        self._database, (self.step, periods) = database, _SPANS[span]
        last = int(now // self.step)
        self._periods = range(last + 1 - periods, last + 1)
        self.start = self._periods[0] * self.step
        self._counts = {period: count for period, count, *_ in self._rows(_EVERY_SAMPLE)}

    def teams(self) -> list[str]:
        query = "SELECT DISTINCT team FROM team_samples WHERE step = ? AND team > '' AND period >= ? ORDER BY team"
        return [team for (team,) in self._database.read(query, self.step, self._periods[0])]

    def of(self, team: str) -> tuple[Series, Series, Series]:
        """Its mean GPUs in each period: held, waiting and of its quota."""
        rows = self._rows(team)
        held, waiting, quota = (self._means({row[0]: row[column] for row in rows}) for column in (2, 3, 4))
        return held, waiting, quota

    def _means(self, sums: dict[float, float]) -> Series:
        counts = self._counts
        return [round(sums.get(each, 0) / counts[each], 2) if each in counts else None for each in self._periods]

    def _rows(self, team: str) -> list[tuple[float, ...]]:
        query = "SELECT period, samples, held, waiting, quota FROM team_samples WHERE step = ? AND team = ?"
        return self._database.read(query, self.step, team)
