"""Stopping jobs: only when all of a plan's victims can be, only a few at a time, and not for ever."""

from functools import partial
from itertools import takewhile

from gpufleet.backends.errors import RefusedError
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record, Run
from gpufleet.controller.site import Fault
from gpufleet.model.events import StopFailed

_LONGEST_STOP = 900.0  # after which the room is no longer counted on
_REPRIEVE = 60.0  # for a job that could not be stopped, before it may be chosen again


class Stops:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._under_way: dict[Record, Run] = {}
        self._put_off: dict[Record, None] = {}

    def pursue(self, record: Record, run: Run) -> None:
        """Take the next step towards stopping a run that is `leaving`."""
        desk = self._desk
        backend = desk.sites[record.site].backend
        if run.told_to_stop:
            if desk.now >= run.deadline:
                self.give_up(record, "it has not left")
            desk.remind(record, run.deadline)
        elif not run.checked:
            # Each victim is checked with those before it, so that only the ones beyond a shared budget are refused.
            earlier = takewhile(lambda each: each is not record, run.fellows)
            others = [each.name for each in earlier if each.site == record.site]
            check = partial(backend.check_stop_with, record.name, others)
            desk.order(record, check, partial(self._checked, record, run))
        elif not self._may_stop(run):
            self._put_off[record] = None
        else:
            run.told_to_stop, run.deadline = True, desk.now + _LONGEST_STOP
            self._under_way[record] = run
            desk.order(record, partial(backend.stop, record.name, run.leaving), partial(self._answered, record, run))

    def review(self) -> None:
        """Wake the jobs that were put off and need be no longer."""
        for record, run in list(self._under_way.items()):
            if record.run is not run or not run.told_to_stop:
                del self._under_way[record]
        for record in list(self._put_off):
            if not record.run or not record.run.leaving or self._may_stop(record.run):
                del self._put_off[record]
                self._desk.due[record] = None

    def give_up(self, record: Record, why: str) -> None:
        """The job stays, and so do its fellows that have not been told to go. The pass plans again without it."""
        desk, run = self._desk, record.run
        assert run
        record.stays_until = desk.now + _REPRIEVE
        if not desk.settings.shadow:
            desk.journal.note(desk.now, record, "refused-stop", f"could not be stopped: {why}")
        for each in dict.fromkeys([record, *run.fellows]):
            if (its := each.run) and its.leaving and (each is record or not its.told_to_stop):
                its.leaving, its.fellows, its.checked, its.told_to_stop = "", [], False, False
                desk.due[each] = None
                if each.known_as:
                    desk.events.append(StopFailed(each.id))

    def _may_stop(self, run: Run) -> bool:
        """Stops that end spending, or a start that has failed, wait for nothing."""
        others = (each.run for each in run.fellows if each.run and each.run.leaving)
        has_turn = len(self._under_way) < self._desk.settings.max_stops and all(other.checked for other in others)
        return has_turn or run.failed or run.rental is not None

    def _checked(self, record: Record, run: Run, fault: Fault | None) -> None:
        if record.run is run and run.leaving:
            run.checked = fault is None
            if isinstance(fault, RefusedError):
                self.give_up(record, str(fault))

    def _answered(self, record: Record, run: Run, fault: Fault | None) -> None:
        if record.run is run and isinstance(fault, RefusedError):
            self.give_up(record, str(fault))
        elif fault:
            run.told_to_stop = False
