"""The changes in a job's life: it starts, is found running, leaves, fails to start or ends."""

import math
from functools import partial

from gpufleet.backends.base import JobReport, Launch, Phase
from gpufleet.backends.errors import RefusedError
from gpufleet.controller import routes
from gpufleet.controller.describe import job_view, where
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record, Run
from gpufleet.controller.site import Fault, Order
from gpufleet.formats.routes.stored import cells_of
from gpufleet.model.allocation import Allocation
from gpufleet.model.cloud import START_TIMEOUT
from gpufleet.model.errors import InputError
from gpufleet.model.events import Finished, Stopped

_LONGEST_BACK_OFF = 300.0


class Runs:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._unwiring: list[tuple[str, dict[str, object]]] = []
        for site, document in desk.journal.get("unwiring", []):
            self._unwire(site, document)

    def begin(self, record: Record, allocation: Allocation) -> None:
        """The pass has started the job: on owned nodes or in a cloud. No order is given yet."""
        desk = self._desk
        entry, placement = desk.scheduler.state.entries[record.id], allocation.tasks
        run = record.run = Run(
            desk.atlas.seats_of(placement), entry.since, allocation.rental, imagined=desk.settings.shadow
        )
        desk.due[record] = None
        if run.imagined:
            return
        record.site = (
            desk.site_of[run.rental.quote.cloud.name] if run.rental else desk.atlas.places[placement[0].node][0]
        )
        record.runs += 1
        self.set_deadline(record, run)
        if allocation.wiring:
            run.wiring = desk.atlas.drawing(placement), cells_of(allocation.wiring)
        desk.journal.save(record)
        desk.journal.note(desk.now, record, "burst" if run.rental else "start", f"starts {where(record, run)}")

    def set_deadline(self, record: Record, run: Run) -> None:
        patience = self._desk.sites[record.site].backend.start_timeout
        run.deadline = self._desk.now + (
            run.rental.quote.cloud.startup_time + START_TIMEOUT if run.rental else patience
        )

    def launch(self, record: Record, run: Run) -> None:
        desk = self._desk
        command, sure = desk.sites[record.site].backend.setup.settings.routes_command, not run.maybe_ordered
        try:
            if command and not run.routes and len({seat.node for seat in run.seats}) > 1:
                run.routes = self._routes(record)
        except InputError as error:
            self.fail(record, f"its routes cannot be written: {error}", never_ran=sure)
            return
        run.ordered = run.maybe_ordered = True
        self.set_deadline(record, run)
        desk.journal.save(record)
        self.order_start(record, run, run.routes["add"] if run.routes else None, sure)

    def order_start(
        self, record: Record, run: Run, wiring: dict[str, object] | None = None, first: bool = False
    ) -> None:
        """If the `first` order of a run is refused, the job has not run."""
        backend = self._desk.sites[record.site].backend
        cloud, deadline = (run.rental.quote.cloud.name, run.rental.paid_until) if run.rental else ("", math.inf)
        drained = frozenset(node for site, node in self._desk.drained if site == record.site)
        launch = Launch(record.name, run.seats, cloud, record.runs - 1, deadline, drained)

        def act() -> None:
            if wiring and (command := backend.setup.settings.routes_command):
                routes.hand_over(command, wiring)
            backend.start(launch)

        def then(fault: Fault | None) -> None:
            if record.run is run and isinstance(fault, RefusedError):
                if fault.node:
                    record.avoids.add((record.site, fault.node))
                self.fail(record, str(fault), never_ran=first)
            elif fault:
                run.ordered = False
            elif first:
                run.sent_deadline = deadline

        self._desk.order(record, act, then, needs_commit=True)

    def extend(self, record: Record, run: Run, deadline: float) -> None:
        """Tell the cluster how long the job's machines are paid for."""
        desk = self._desk

        def then(fault: Fault | None) -> None:
            if isinstance(fault, RefusedError):
                run.leaving = f"its lease ends, and {fault}"
            elif not fault:
                run.sent_deadline = deadline

        desk.order(
            record, partial(desk.sites[record.site].backend.extend, record.name, deadline), then, needs_commit=True
        )

    def confirm(self, record: Record, run: Run, report: JobReport) -> None:
        run.confirmed, record.failures, record.trouble = True, 0, ""
        record.avoids.clear()
        if run.rental:
            run.since = min(max(report.started or self._desk.now, run.rental.start), self._desk.now)
        record.first_start = record.first_start or run.since
        self._desk.journal.save(record)

    def adopt(self, record: Record, report: JobReport) -> Run:
        """The job holds seats that the pass did not give it."""
        desk = self._desk
        desk.withdraw(record)
        if before := record.run:
            record.runs -= not before.imagined
            self._close(record, desk.now)
        since = min(report.started or desk.now, desk.now - 0.001)  # the pass stops no job at the instant of its start
        run = record.run = Run(report.tasks, since, ordered=True, maybe_ordered=True)
        record.runs += 1
        self.set_deadline(record, run)
        desk.journal.save(record)
        return run

    def leave(self, record: Record, why: str, time: float | None = None) -> None:
        """The job has left its seats unfinished, and waits again."""
        desk, run = self._desk, record.run
        assert run
        end = self._end_of(run, time if time and time >= run.since else None)  # or it is an earlier run's end
        worked = self._worked(record, end)
        kept = record.job.checkpointable
        record.progress += worked * kept
        if record.known_as:
            desk.events.append(Stopped(record.id, 0.0 if kept else desk.now - run.since))
        self._close(record, end)
        desk.journal.note(desk.now, record, "stopped", f"stopped: {why}")

    def fail(self, record: Record, why: str, never_ran: bool = False) -> None:
        """The job holds nothing, and is left out of the pass for a time that doubles with each failure."""
        desk = self._desk
        desk.withdraw(record)
        if run := record.run:
            record.runs -= never_ran
            record.progress += self._worked(record, desk.now) * record.job.checkpointable
            self._close(record, desk.now if run.maybe_ordered else run.rental.start if run.rental else 0.0)
        record.not_before = desk.now + min(2.0 ** min(record.failures, 20), _LONGEST_BACK_OFF)
        record.failures, record.trouble = record.failures + 1, why
        desk.journal.note(desk.now, record, "failed-start", f"could not start: {why}")

    def end(self, record: Record, phase: Phase, why: str, time: float | None = None) -> None:
        desk, run = self._desk, record.run
        if record.held and phase is Phase.FAILED:
            why += "; the state was restored from a backup, so it may have ended otherwise"
        end = self._end_of(run, time)
        ran = (
            run is not None
            and not run.imagined
            and (run.confirmed or (run.maybe_ordered and phase is not Phase.CANCELLED))
        )
        if run and ran:
            run.confirmed, record.first_start = True, record.first_start or run.since
        duration = record.progress + self._worked(record, end) if record.first_start else None
        finished = ran and phase is not Phase.CANCELLED
        if finished and record.known_as:
            desk.events.append(Finished(record.id))
        elif finished and duration is not None:
            desk.scheduler.learn_from(record.job, duration)
        else:
            desk.withdraw(record)
        view = job_view(desk, record, (phase, why, end))
        self._close(record, end)
        record.known_as = None
        del desk.records[record.id]
        desk.journal.archive(record, view, duration, finished)
        if record.managed:
            desk.journal.note(desk.now, record, phase.value, f"{phase.value}: {why}" if why else phase.value)

    def _end_of(self, run: Run | None, reported: float | None) -> float:
        """A rented job that left unseen did so by the deadline that its cluster keeps."""
        now = self._desk.now
        if reported and (not run or not run.rental or reported >= run.rental.start):
            return min(reported, now)
        if run and run.rental and run.seen_at < run.rental.paid_until:
            return min(now, run.rental.paid_until)
        return now

    def _worked(self, record: Record, until: float) -> float:
        """Seconds of work in the present run. What a restart costs is not seen, so it is taken as configured."""
        run = record.run
        if not run or not run.confirmed:
            return 0.0
        return max(0.0, until - run.since - (self._desk.settings.restart_cost if record.runs > 1 else 0.0))

    def _close(self, record: Record, end: float) -> None:
        desk, run = self._desk, record.run
        record.run = None
        desk.journal.save(record)
        if run and run.rental and not run.imagined:
            record.cost += desk.money.settle(record.id, run.rental, end)
        if run and run.routes:
            self._unwire(record.site, run.routes["remove"])

    def _routes(self, record: Record) -> dict[str, dict[str, object]] | None:
        desk = self._desk
        entry = desk.scheduler.state.entries.get(record.id)
        if not entry or not entry.allocation.tasks:
            return None
        cluster = next(cluster for cluster in desk.atlas.fleet.clusters if cluster.name == record.site)
        first = desk.atlas.numbers[record.site, cluster.nodes[0].name]
        return routes.documents(
            record.job, entry.allocation, cluster, first, desk.sites[record.site].backend.setup.settings
        )

    def _unwire(self, site: str, document: dict[str, object]) -> None:
        """Before any later start, which may be on the same GPUs. For that reason too, a refusal is not tried again."""
        desk, chore = self._desk, (site, document)
        if site not in desk.sites or not (command := desk.sites[site].backend.setup.settings.routes_command):
            return

        def then(fault: Fault | None) -> None:
            if isinstance(fault, RefusedError):
                desk.journal.warn(desk.now, str(document["job"]), "routes-left", f"its routes may be left: {fault}")
            elif fault:
                return  # this replica no longer leads, and the next one will see to it
            self._unwiring.remove(chore)
            desk.journal.set("unwiring", self._unwiring)

        self._unwiring.append(chore)
        desk.journal.set("unwiring", self._unwiring)
        desk.orders[site].append(Order(partial(routes.hand_over, command, document), then, first=True))
