"""In shadow mode, sets what the pass decides beside what the present scheduler does."""

from collections.abc import Iterable

from gpufleet.backends.base import JobReport, Phase, PlacedTask
from gpufleet.controller.describe import listed, reason_of, where
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record
from gpufleet.controller.views import Difference

_KEPT = 500


class Shadow:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._differences: dict[tuple[str, str], Difference] = {}

    @property
    def differences(self) -> tuple[Difference, ...]:
        return tuple(reversed(self._differences.values()))

    def looks_first(self, record: Record, report: JobReport) -> bool:
        """A job that started between two looks is offered to the pass as if it waited, for one step."""
        desk = self._desk
        if not (desk.settings.shadow and record.is_news and record.managed and report.phase is Phase.RUNNING):
            return False
        record.is_news, desk.due[record] = False, None
        return not record.known_as

    def would_start(self, record: Record) -> None:
        assert record.run
        self._add(record, "start", f"start {where(record, record.run)}", "still waits", same=False)

    def would_stop(self, record: Record, what: str) -> None:
        self._add(record, "stop", what, "runs on", same=False)

    def compare(self, record: Record, report: JobReport) -> None:
        """The present scheduler has started the job."""
        desk, run = self._desk, record.run
        if not (desk.settings.shadow and record.managed and (record.known_as or record.rejected)) or (
            run and not run.imagined
        ):
            return
        theirs = f"started on {listed(_nodes(report.tasks))} of {record.site}" if report.tasks else "started in a cloud"
        if run:
            same = set(_nodes(run.seats)) == set(_nodes(report.tasks))
            self._add(record, "start", f"start {where(record, run)}", theirs, same)
        else:
            same = False
            self._add(record, "start", f"wait: {reason_of(desk, record)[1]}", theirs, same)
        desk.journal.counts["shadow-same" if same else "shadow-different"] += 1

    def _add(self, record: Record, about: str, ours: str, theirs: str, same: bool) -> None:
        self._differences.pop((record.id, about), None)
        self._differences[record.id, about] = Difference(self._desk.now, record.id, ours, theirs, same)
        if len(self._differences) > _KEPT:
            del self._differences[next(iter(self._differences))]


def _nodes(seats: Iterable[PlacedTask]) -> list[str]:
    return [seat.node for seat in seats]
