"""The changes in a job's life: it starts, is found running, leaves its nodes, fails to start or ends."""

import math
from dataclasses import replace

from gpufleet.backends.base import Backend, JobReport, Launch, Phase
from gpufleet.backends.errors import RefusedError, TakenError
from gpufleet.controller.clusters.worker import Failure
from gpufleet.controller.reconcile.progress import note_success
from gpufleet.controller.reconcile.route_hooks import RouteHooks
from gpufleet.controller.records import CONFIRM, LOSE_START, SEND_START, Eviction, JobRecord, Run, RunState
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.node_index import placed_tasks
from gpufleet.controller.state.speeds import type_of_run
from gpufleet.controller.state.usage import record_run
from gpufleet.controller.status.jobs import job_view
from gpufleet.controller.views import JobView
from gpufleet.controller.webhooks.messages import body_of
from gpufleet.controller.wording import where
from gpufleet.formats.backends.webhooks import EventName
from gpufleet.formats.routes.stored import cells_of
from gpufleet.model.allocation import NOTHING
from gpufleet.model.attempt import Attempt
from gpufleet.model.cloud import START_TIMEOUT, Rental
from gpufleet.model.errors import InputError
from gpufleet.model.events import Finished, Stopped

_NODE_AVOIDED_FOR = 60.0  # seconds after the back-off
_LONGEST_BACK_OFF = 300.0


class JobTransitions:
    def __init__(self, state: ControllerState, routes: RouteHooks) -> None:
        self._state, self._routes = state, routes

    def begin(self, record: JobRecord) -> None:
        """The scheduler has started the job, on owned nodes or in a cloud. Its cluster is told later."""
        state, entry = self._state, self._state.entries[record.id]
        allocation, rental = entry.allocation, entry.allocation.rental
        cluster = (
            state.constraints.backend_of[rental.quote.cloud.name]
            if rental
            else state.ledger.cluster_of(allocation).name
        )
        run = record.run = Run(RunState.PLANNED, placed_tasks(state.ledger, allocation.tasks), entry.since, rental)
        state.queue.add(record)
        if state.workers[cluster].simulated:  # nothing of it is stored, counted or billed
            run.state = RunState.SIMULATED
            if record.report:
                self.send_start(record, run)
            return
        record.cluster, record.runs = cluster, record.runs + 1
        run.deadline = state.ledger.budgets.deadlines.get(record.id, math.inf)
        self.set_start_deadline(record, run)
        if allocation.wiring:
            run.wiring = state.nodes.wiring_key(cluster, allocation.tasks), cells_of(allocation.wiring)
        state.store.save(record)
        text = f"starts {where(cluster, run.tasks, rental, state.currency)}"
        state.store.add_event(state.now, record, "burst" if rental else "start", text)

    def set_start_deadline(self, record: JobRecord, run: Run) -> None:
        on_nodes = self._state.workers[record.cluster].backend.start_timeout
        timeout = run.rental.quote.cloud.startup_time + START_TIMEOUT if run.rental else on_nodes
        run.start_deadline = self._state.now + timeout

    def launch(self, record: JobRecord, run: Run) -> None:
        first = not run.may_have_started
        try:
            self._routes.prepare(record, run)
        except InputError as error:
            self.fail_start(record, f"its routes cannot be written: {error}", never_ran=first)
            return
        run.change(SEND_START)
        self.set_start_deadline(record, run)
        self._state.store.save(record)
        self.send_start(record, run, run.routes["add"] if run.routes else None, first)

    def send_start(
        self, record: JobRecord, run: Run, routes_to_add: dict[str, object] | None = None, first: bool = False
    ) -> None:
        """If the `first` start of a run is refused, the job has not run."""
        cloud, deadline = run.rental.quote.cloud.name if run.rental else "", run.paid_until
        drained = frozenset(node for cluster, node in self._state.drained if cluster == record.cluster)
        launch = Launch(record.name, run.tasks, cloud, record.runs - 1, deadline, drained, record.time_used, run.share)

        cluster = record.cluster

        def start(backend: Backend) -> None:
            if routes_to_add:
                self._routes.send(cluster, routes_to_add, backend)
            backend.start(launch)

        def done(failure: Failure | None) -> None:
            if record.run is run and isinstance(failure, RefusedError):
                if failure.node:
                    record.avoids.add((record.cluster, failure.node))
                taken = isinstance(failure, TakenError)
                self.fail_start(record, str(failure), never_ran=first or taken, back_off=not taken)
                record.avoids_nodes_until = max(record.back_off_until, self._state.now) + _NODE_AVOIDED_FOR
            elif failure:
                run.change(LOSE_START)
            elif first:
                run.sent_deadline = deadline

        self._state.outbox.add_for(record, start, done, needs_commit=True)

    def extend(self, record: JobRecord, run: Run, deadline: float) -> None:
        """Tell the cluster until when the job is paid for."""

        def done(failure: Failure | None) -> None:
            if isinstance(failure, RefusedError):
                run.eviction = run.eviction or Eviction(f"its lease ends, and {failure}")
            elif not failure:
                run.sent_deadline = deadline

        name = record.name
        self._state.outbox.add_for(record, lambda backend: backend.extend(name, deadline), done, needs_commit=True)

    def confirm(self, record: JobRecord, run: Run, report: JobReport) -> None:
        """The cluster reports the job running."""
        run.change(CONFIRM)
        record.failures, record.last_error = 0, ""
        record.avoids.clear()
        if run.rental:
            run.since = min(max(report.started or self._state.now, run.rental.start), self._state.now)
        started = max(run.since, min(report.started or 0.0, self._state.now))
        self._note_start(record, started)
        self._state.store.save(record)
        if not run.continues:
            self._notify("started", record, started)

    def _note_start(self, record: JobRecord, time: float) -> None:
        if not record.first_start:
            record.first_start = time
            self._state.histograms.note_first_start(record, time)

    def adopt(self, record: JobRecord, report: JobReport) -> Run:
        """The job is on nodes that the scheduler did not give it."""
        state = self._state
        record.runs += record.real_run is None
        share = record.run.share if record.run and record.run.has_run and len(report.tasks) == 1 else None
        since = min(report.started or state.now, state.now - 0.001)  # no job is stopped at the instant of its start
        continues = record.run is not None and record.run.start_was_notified
        self._close_run(record, state.now, continued_from=since)
        run = record.run = Run(RunState.STARTING, report.tasks, since, share=share, continues=continues)
        record.published_reason = ""
        self.set_start_deadline(record, run)
        state.events.adopt(record)
        return run

    def requeue(self, record: JobRecord, why: str, time: float | None = None) -> None:
        """The job has left its nodes unfinished, and waits again."""
        state, run = self._state, record.run
        assert run
        end = self._end_time(run, time if time and time >= run.since else None)  # or it is an earlier run's end
        if lost := self._keep_progress(record, run, end):
            why += f"; it lost {lost:,.0f} s of work that it had not saved"
        if record.scheduled_as and (entry := state.entries.get(record.id)):
            state.events.add(Stopped(record.id, max(0.0, entry.ran(state.now) - record.progress)), about=record)
        if run.start_was_notified:
            self._notify("stopped", record, end, why)
        self._close_run(record, end, lost if record.job.checkpointable else max(0.0, end - run.since))
        state.store.add_event(state.now, record, "stopped", f"stopped: {why}")

    def fail_start(self, record: JobRecord, why: str, never_ran: bool = False, back_off: bool = True) -> None:
        """The job holds nothing, and is not scheduled for a time that doubles with each failure."""
        state = self._state
        state.events.withdraw(record)
        if run := record.run:
            self._keep_progress(record, run, state.now)
            if run.start_was_notified:
                self._notify("stopped", record, state.now, why)
            record.runs -= never_ran
            record.failed_runs += not (never_ran or run.has_run)
            self._close_run(record, run.rental.start if run.rental and not run.may_have_started else state.now)
        if back_off:
            record.back_off_until = state.now + min(2.0 ** min(record.failures, 20), _LONGEST_BACK_OFF)
            record.failures, record.last_error = record.failures + 1, why
        state.store.add_event(state.now, record, "failed-start", f"could not start: {why}")

    def end(self, record: JobRecord, phase: Phase, why: str, time: float | None = None) -> None:
        state, run = self._state, record.run
        if record.held and phase is Phase.FAILED:
            why += "; the state was restored from a backup, so it may have ended otherwise"
        end = self._end_time(run, time)
        finished = run is not None and run.may_have_started and phase is not Phase.CANCELLED
        if run and finished:  # perhaps between two polls
            self._note_start(record, run.since)
            if not run.start_was_notified:
                self._notify("started", record, min(run.since, end))
            run.change(CONFIRM)
        duration = self._measured_duration(record, end) if record.first_start else None
        if run and finished and phase is Phase.SUCCEEDED:
            note_success(state, record, run, end)
        if finished and record.scheduled_as:
            state.events.add(Finished(record.id), about=record)
        elif finished:
            state.scheduler.learn_from(record.job, duration)
        else:
            state.events.withdraw(record)
        view = job_view(state, record, (phase, why, end))
        self._notify("ended", record, end, why, view)
        self._close_run(record, end)
        record.scheduled_as = None
        del state.records[record.id]
        state.job_index.remove(record.id)
        state.store.move_to_history(record, view, duration, finished)
        if record.managed:
            state.store.add_event(state.now, record, phase.value, f"{phase.value}: {why}" if why else phase.value)

    def _notify(
        self, event: EventName, record: JobRecord, time: float, why: str = "", view: JobView | None = None
    ) -> None:
        """Call it while the record still has its run, which has the nodes."""
        state = self._state
        if record.managed and state.webhooks.wants(event):
            body = body_of(event, view or job_view(state, record), time, why, state.currency)
            state.webhooks.add(event, record.id, body, state.now)

    def _end_time(self, run: Run | None, reported: float | None) -> float:
        """A job that left unseen did so by the deadline that its cluster enforces."""
        now = self._state.now
        if reported and (not run or not run.rental or reported >= run.rental.start):
            return min(reported, now)
        if run and run.seen_at < run.paid_until:
            return min(now, run.paid_until)
        return now

    def _keep_progress(self, record: JobRecord, run: Run, end: float) -> float:
        """Returns the seconds that a periodic job loses."""
        if not record.job.checkpointable:
            return 0.0
        saved = min(run.saved_at or run.since, end) if record.job.periodic and run.has_run else end
        record.time_used = self._time_used(record, saved)
        record.progress, record.lost = self._progress(record, saved), record.lost + end - saved
        return end - saved

    def _progress(self, record: JobRecord, time: float) -> float:
        """The scheduler has no attempt for a job that it has not adopted, and only guesses when a rented one began."""
        state, run = self._state, record.run
        if not run or not run.has_run:
            return record.progress
        entry = state.entries.get(record.id)
        attempt = entry.attempt if entry else None
        if not attempt or attempt.start != run.since:
            restart_cost = state.settings.restart_cost
            attempt = Attempt(record.id, record.runs - 1, NOTHING, run.since, record.progress, restart_cost)
            attempt.speed = state.speeds.on(record, type_of_run(record, run, state.ledger)) if state.speeds else 1.0
        return attempt.progress_at(time)

    def _time_used(self, record: JobRecord, time: float) -> float:
        if not record.run or not record.run.has_run:
            return record.time_used
        restart_cost = self._state.settings.restart_cost
        return Attempt("", record.runs - 1, NOTHING, record.run.since, record.time_used, restart_cost).progress_at(time)

    def _measured_duration(self, record: JobRecord, end: float) -> float:
        """Of all its work on the type that it had last, which becomes its `ran_on`."""
        state, work = self._state, self._progress(record, end)
        gpu_type = type_of_run(record, record.run, state.ledger) if record.run else ""
        if not state.speeds:
            record.job = replace(record.job, ran_on=gpu_type)
            return work
        record.job = replace(record.job, ran_on=gpu_type or state.speeds.reference)
        if gpu_type and record.runs - record.failed_runs == 1:  # what was learned meanwhile must not change this
            return self._time_used(record, end)
        return work / state.speeds.on(record, record.job.ran_on)

    def _close_run(self, record: JobRecord, end: float, lost: float = 0.0, continued_from: float = math.inf) -> None:
        """The time from `continued_from` belongs to the run that takes its place."""
        run, record.run = record.real_run, None
        self._state.store.save(record)
        if run and run.rental:
            self._bill(record, run.rental, end)
        if run:
            record_run(self._state, record, run, min(end, continued_from), lost, continued_from < math.inf)
        if run and run.routes:
            self._routes.remove(record.cluster, run.routes["remove"])

    def _bill(self, record: JobRecord, rental: Rental, end: float) -> None:
        """The scheduler charges the same bill when it hears of the end, unless the job left before it was adopted."""
        state, rental.returned_at = self._state, end
        state.store.add_bill(record.id, bill := rental.bill(end))
        record.cost += bill.cost
        if not ((entry := state.entries.get(record.id)) and entry.allocation.rental is rental):
            state.ledger.accounts.adopt(rental, end)
            state.ledger.accounts.close(rental, end)
