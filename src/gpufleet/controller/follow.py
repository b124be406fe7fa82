"""Brings one job's record, its cluster and the pass into line, whatever state each is in.

Nothing here depends on how that state came about, so the same code serves a fresh report, a restart
and a cluster that has come back.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from gpufleet.backends.base import JobReport, Phase, PlacedTask
from gpufleet.backends.errors import RefusedError
from gpufleet.controller.admission import asks_of, job_from
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record, Run
from gpufleet.controller.runs import Runs
from gpufleet.controller.shadow import Shadow
from gpufleet.controller.site import Fault
from gpufleet.controller.stops import Stops
from gpufleet.model.allocation import NOTHING
from gpufleet.model.errors import InputError
from gpufleet.model.events import Adopted, Submitted, Updated
from gpufleet.model.job import Request

_READ_AGAIN = 60.0  # a submission that has not been sent, since the nodes that suit it may have changed
_CANCEL_AGAIN = 30.0


class Follower:
    def __init__(self, desk: Desk, runs: Runs, stops: Stops, shadow: Shadow) -> None:
        self._desk, self._runs, self._stops, self._shadow = desk, runs, stops, shadow

    def follow(self, record: Record) -> None:
        desk = self._desk
        site = desk.sites.get(record.site)
        if site is None:
            self._without_a_cluster(record)
        elif site.trouble:
            self._in_silence(record)
        elif site.report and not record.orders:
            record.report = site.report.jobs.get(record.name)
            if record.report:
                self._reported(record, record.report)
            else:
                self._absent(record)
        if desk.records.get(record.id) is record:
            self._tell_the_pass(record)

    def _without_a_cluster(self, record: Record) -> None:
        """It has not been sent anywhere yet, or its cluster has been taken out of the fleet file."""
        desk = self._desk
        if record.site:
            if record.site in desk.settings.forget_clusters or desk.settings.shadow:
                self._runs.end(record, Phase.FAILED, f"{record.site} was removed, and the job was left there as it was")
        elif record.cancelled_by:
            self._runs.end(record, Phase.CANCELLED, f"by {record.cancelled_by}")
        elif record.submission:
            if desk.now >= record.read_at + _READ_AGAIN:
                record.read_at = desk.now
                try:
                    record.asks = asks_of(record.submission, desk.sites)
                    self._take_ask(record, next(iter(record.asks)))
                except InputError as error:
                    record.asks, record.trouble = {}, str(error)
            desk.remind(record, record.read_at + _READ_AGAIN)

    def _in_silence(self, record: Record) -> None:
        """What may be running keeps its seats and its rental. Nothing else is counted on."""
        if (run := record.run) and not record.orders:
            if not run.maybe_ordered and not run.imagined:
                self._runs.fail(record, f"{record.site} does not answer", never_ran=True)
            elif run.leaving and not run.told_to_stop:
                self._stops.give_up(record, f"{record.site} does not answer")

    def _absent(self, record: Record) -> None:
        desk, submission = self._desk, record.submission
        if record.cancelled_by:  # should a delivery still land, it is cancelled as a stray
            self._runs.end(record, Phase.CANCELLED, f"by {record.cancelled_by}")
        elif record.held:
            if record.run:
                self._runs.leave(record, f"{record.site} does not know it")
            record.delivered = False
            desk.journal.save(record)
        elif record.delivered or not submission:
            self._runs.end(record, Phase.CANCELLED, f"it is gone from {record.site}")
        elif desk.disk_full:
            if record.run:
                self._runs.fail(record, "the service's disk is full", never_ran=True)
        elif desk.now >= record.deliver_at and not desk.settings.shadow:
            deliver = desk.sites[record.site].backend.create_held
            record.deliver_at = desk.now + 1
            desk.order(
                record, partial(deliver, record.name, submission), partial(self._delivered, record), needs_commit=True
            )
        else:
            desk.remind(record, record.deliver_at)

    def _delivered(self, record: Record, fault: Fault | None) -> None:
        if isinstance(fault, RefusedError):
            self._runs.fail(record, f"{record.site} refused it: {fault}", never_ran=True)
            record.avoids.add((record.site, ""))
            record.site, record.read_at = "", 0.0
            self._desk.journal.save(record)

    def _reported(self, record: Record, report: JobReport) -> None:
        desk = self._desk
        if not record.delivered:
            record.delivered = True
            desk.journal.save(record)
            desk.journal.note(desk.now, record, "sent", f"sent to {record.site} as {record.name}")
        if report.phase.ended:
            cancelled = record.cancelled_by and report.phase is not Phase.SUCCEEDED
            phase, why = (Phase.CANCELLED, f"by {record.cancelled_by}") if cancelled else (report.phase, report.note)
            self._runs.end(record, phase, why, report.ended)
            desk.notices[record.site][record.name] = partial(desk.sites[record.site].backend.forget, record.name)
            return
        record.managed = report.managed
        if report.spec is not record.asks.get(record.site):
            record.asks = {record.site: report.spec}
            if not record.run or report.phase is Phase.WAITING:
                self._take_ask(record, record.site)
        if report.phase in (Phase.HELD, Phase.WAITING):
            self._idle(record, report)
        elif not self._shadow.looks_first(record, report):
            self._holding(record, report)
        if record.cancelled_by and not record.orders and not desk.settings.shadow:
            if desk.now >= record.cancel_at:
                record.cancel_at = desk.now + _CANCEL_AGAIN
                desk.order(record, partial(desk.sites[record.site].backend.cancel, record.name), lambda fault: None)
            desk.remind(record, record.cancel_at)

    def _take_ask(self, record: Record, site: str) -> None:
        job = job_from(record.asks[site], record.id, record.job.submit_time, record.submission)
        if job != record.job:
            record.job = job
            self._desk.journal.save(record)

    def _idle(self, record: Record, report: JobReport) -> None:
        """The cluster says that the job holds nothing."""
        desk, run = self._desk, record.run
        if run is None or run.imagined:
            return
        if run.failed:
            self._runs.fail(record, record.trouble)
        elif record.held:
            self._runs.leave(record, "the state was restored from a backup", report.ended)
        elif run.confirmed or run.leaving:
            self._runs.leave(record, run.leaving or f"{record.site} took it off its nodes", report.ended)
        elif run.ordered:
            self._runs.fail(record, report.note or f"{record.site} put it back in the queue")
        elif record.cancelled_by:
            return
        elif desk.disk_full:
            self._runs.fail(record, "the service's disk is full", never_ran=True)
        elif report.phase is Phase.WAITING and not desk.settings.shadow:
            self._runs.launch(record, run)
        elif desk.now >= run.deadline:
            self._runs.fail(record, report.note, never_ran=not run.maybe_ordered)
        else:
            desk.remind(record, run.deadline)

    def _holding(self, record: Record, report: JobReport) -> None:
        desk, run = self._desk, record.run
        if run is None or run.imagined or self._is_elsewhere(record, run, report):
            self._shadow.compare(record, report)
            run = self._runs.adopt(record, report)
        elif (seats := _grown(run.seats, report.tasks)) != run.seats:
            run.seats = seats
            desk.withdraw(record)
        run.seen_at = desk.now
        if record.held:  # now it is known what has become of it
            record.held = False
            desk.journal.save(record)
        if run.rental and desk.now < run.rental.paid_until:
            desk.remind(record, run.rental.paid_until)  # to see whether it outstays its deadline
        if report.phase is Phase.RUNNING and not run.confirmed:
            run.maybe_ordered = run.ordered = True
            self._runs.confirm(record, run, report)
        if not record.managed or desk.settings.shadow or record.cancelled_by:
            return
        if not run.leaving and desk.now >= record.stays_until:
            if report.phase is Phase.STARTING:
                self._starting(record, run, report)
            elif record.job.checkpointable and (drained := self._drained_under(record, run)):
                run.leaving = f"node {drained} is drained"
        if record.run is not run or record.orders:
            return
        if run.leaving:
            self._stops.pursue(record, run)
        elif run.rental and run.ordered and max(run.sent_deadline, desk.now) < run.rental.paid_until < math.inf:
            self._runs.extend(record, run, run.rental.paid_until)

    def _starting(self, record: Record, run: Run, report: JobReport) -> None:
        """A run that was whole is starting again when one of its workers has been replaced."""
        desk = self._desk
        if not run.ordered:
            self._runs.launch(record, run)
        elif not run.confirmed and desk.now >= run.deadline:
            run.leaving = record.trouble = report.note or "it was still starting when its time for that ran out"
            run.failed = run.checked = True
        elif report.unfinished and desk.now >= run.resume_at:
            run.resume_at = desk.now + 1
            self._runs.order_start(record, run)
        else:
            desk.remind(record, run.resume_at if report.unfinished else run.deadline)

    def _drained_under(self, record: Record, run: Run) -> str:
        return next((seat.node for seat in run.seats if (record.site, seat.node) in self._desk.drained), "")

    def _is_elsewhere(self, record: Record, run: Run, report: JobReport) -> bool:
        """A job of ours keeps all its seats while it uses any. Another scheduler's has just what is reported."""
        if run.rental:
            return any((record.site, seat.node) in self._desk.atlas.numbers for seat in report.tasks)
        if not record.managed or self._desk.settings.shadow:
            return sorted(seat[:4] for seat in report.tasks) != sorted(seat[:4] for seat in run.seats)
        if self._desk.sites[record.site].backend.assigns_devices:
            return [(seat.node, set(seat.devices)) for seat in report.tasks] != [
                (seat.node, set(seat.devices)) for seat in run.seats
            ]
        booked = _totals(run.seats, "gpus")
        return any(node not in booked or gpus > booked[node] for node, gpus in _totals(report.tasks, "gpus").items())

    def _tell_the_pass(self, record: Record) -> None:
        desk, run, known = self._desk, record.run, record.known_as
        if run:
            desk.remind(record, record.stays_until)
        elif not self._may_start(record):
            desk.remind(record, record.not_before)
            entry = desk.scheduler.state.entries.get(record.id)
            if not (entry and entry.nomination and not record.cancelled_by):  # a job that moves is held for a moment
                desk.withdraw(record)
            return
        job = desk.as_the_pass_sees(record)
        if known and not run and (_size(known.request), known.owner) != (_size(job.request), job.owner):
            desk.withdraw(record)
        if record.known_as:
            if job != known and not (run and _size(record.known_as.request) != _size(job.request)):
                desk.events.append(Updated(job))
                record.known_as = job
        elif run:
            desk.found.append(record)
        elif not record.rejected or record.rejected[0] != job:
            record.known_as, record.rejected = job, None
            again = Adopted(job, NOTHING, desk.now, record.runs, record.progress)
            desk.events.append(again if record.runs else Submitted(job))

    def _may_start(self, record: Record) -> bool:
        if record.held or self._desk.disk_full:
            return False
        if record.cancelled_by or not record.managed or not record.asks or self._desk.now < record.not_before:
            return False
        return record.report is None or record.report.phase is not Phase.HELD


def _size(request: Request) -> Request:
    return request.on_any_node()._replace(clusters=())


def _totals(seats: Sequence[PlacedTask], amount: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for seat in seats:
        totals[seat.node] += getattr(seat, amount)
    return totals


def _grown(booked: tuple[PlacedTask, ...], reported: tuple[PlacedTask, ...]) -> tuple[PlacedTask, ...]:
    """The booked seats, with any CPUs and memory that the cluster gave beyond them."""
    cpus, memory = (_totals(reported, amount) - _totals(booked, amount) for amount in ("cpus", "memory"))
    if not cpus and not memory:
        return booked
    return tuple(
        seat._replace(cpus=seat.cpus + cpus.pop(seat.node, 0), memory=seat.memory + memory.pop(seat.node, 0))
        for seat in booked
    )
