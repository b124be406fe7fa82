"""What users and administrators can ask of a running scheduler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gpufleet.backends.base import Submission
from gpufleet.backends.errors import DiskFullError, ForbiddenError, NoSuchError
from gpufleet.controller.clusters.admission import job_from, specs_of
from gpufleet.controller.loop import ControlLoop
from gpufleet.controller.manager import ControllerManager
from gpufleet.controller.reconcile.progress import note_progress
from gpufleet.controller.reconcile.saves import CLOCK_SKEW, note_save
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.usage import release_budgets, running_runs
from gpufleet.controller.status.attempts import attempts_of
from gpufleet.controller.status.dry_run import DryRun
from gpufleet.controller.status.fleet import FleetSnapshot
from gpufleet.controller.status.jobs import explain, job_view, with_starts
from gpufleet.controller.storage import disk
from gpufleet.controller.storage.job_store import job_events
from gpufleet.controller.storage.runs import PastRun, all_runs
from gpufleet.controller.views import FleetStatus, JobExplanation, JobView
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.job import Job
from gpufleet.scheduler.jobs.queue import Entry

DRY_RUN = "dry-run"
_STARTS_AT_ONCE = 200  # jobs, before the lock is given back
_EVENTS_SHOWN = 100


class Controller:
    """Every method blocks, is for any thread, and raises `UnavailableError` unless this replica is ready."""

    def __init__(self, manager: ControllerManager) -> None:
        self.manager, self._locked = manager, manager.locked

    # Actions.

    def submit(
        self, submission: Submission, dry_run: bool = False, check: Callable[[Job, set[str]], None] | None = None
    ) -> JobExplanation:
        """The job is on disk when this returns.

        `check` may refuse the job as each cluster reads it. It is also given the fleet's teams that the cluster
        does not grant to this user as a namespace or an account.
        """
        if self.manager.settings.shadow and not dry_run:
            raise InputError(
                "This service runs in shadow mode, and starts nothing. Use --dry-run, or submit as before."
            )
        with self._locked() as loop:
            fleet, workers = loop.state.settings.fleet, loop.state.workers
            first = None if dry_run else _submitted_before(loop.state, submission)
        if first:
            return self._with_events(first)
        specs = specs_of(submission, workers, ask_clusters=True)
        if check:
            teams = {team.name for team in fleet.fleet.queues}
            for cluster, spec in specs.items():
                granted = fleet.backends[cluster].settings.teams_granted(submission.user)
                check(job_from(spec, "", 0.0, submission), teams.difference(granted))
        if dry_run:
            with self._locked() as loop:
                trial = DryRun(loop.state, _admissible(loop.state, loop.new_record(submission, specs, DRY_RUN)))
            return trial.explain()
        with self._locked() as loop:
            if not (answer := _submitted_before(loop.state, submission)):
                record = _admissible(loop.state, loop.new_record(submission, specs))
                disk.check_room(self.manager.folder)
                loop.accept(record)
                self.manager.run_once(loop)
                answer = _explain(loop.state, record.id)
        return self._with_events(answer)

    def cancel(self, id: str, user: str | None) -> JobView:
        """No `user` means an administrator. A user may cancel only what they submitted."""
        with self._locked() as loop:
            view = _view(loop.state, id)
            if user is not None and not (view.submitted and view.user == user):
                raise ForbiddenError(f"Job {id} was not submitted by you. Ask an administrator to cancel it.")
            if record := loop.state.records.get(id):
                if self.manager.settings.shadow or not record.managed:
                    raise InputError(f"Job {id} belongs to another scheduler. Cancel it in {record.cluster}.")
                loop.cancel(record, user or "an administrator")
                self.manager.run_once(loop)
                if not record.report:  # or its cluster keeps the cancellation
                    _check_recorded(loop, "cancellation")
            return _view(loop.state, id)

    def saved(self, id: str, when: float | None = None) -> JobView:
        """A periodic job has saved its work, by default just now."""
        with self._locked() as loop:
            self.manager.run_once(loop)  # which sets the time
            state, view = loop.state, _view(loop.state, id)
            if not view.periodic:
                raise InputError(f"Job {id} is not periodic, so its saves change nothing. Submit it with --periodic.")
            if not (record := state.records.get(id)) or not (run := record.real_run):
                raise InputError(f"Job {id} is not running, so it cannot have saved.")
            if when and when > state.now + CLOCK_SKEW:
                raise InputError(f"That save is {when - state.now:,.0f} s in the future. Check the clock of its node.")
            note_save(state, record, run, when or state.now)
            self.manager.run_once(loop)
            return _view(state, id)

    def progressed(self, id: str, steps: float, when: float | None = None) -> JobView:
        """A running job had done so many steps, by default just now."""
        with self._locked() as loop:
            self.manager.run_once(loop)  # which sets the time
            state, view = loop.state, _view(loop.state, id)
            if not (record := state.records.get(view.id)) or not (run := record.real_run):
                raise InputError(f"Job {id} is not running, so it cannot have made progress.")
            if when and when > state.now + CLOCK_SKEW:
                raise InputError(f"That time is {when - state.now:,.0f} s in the future. Check the clock of its node.")
            note_progress(state, record, run, when or state.now, steps)
            self.manager.run_once(loop)
            return _view(state, id)

    def release(self, ids: Sequence[str] | None, renting: bool = False, budgets: bool = False) -> list[JobView]:
        """Let jobs run that a restore has held. None means all of them."""
        with self._locked() as loop:
            held = {id: record for id, record in loop.state.records.items() if record.held}
            for id in ids or ():
                if id not in held:
                    raise InputError(f"Job {_view(loop.state, id).id} is not held because of a restore.")
            chosen = list(held if ids is None else dict.fromkeys(ids))
            loop.release([held[id] for id in chosen], renting)
            if budgets:
                release_budgets(loop.state)
            self.manager.run_once(loop)
            _check_recorded(loop, "release")
            return [_view(loop.state, id) for id in chosen]

    def drain(self, cluster: str, node: str, drained: bool = True) -> None:
        """A drained node takes no new jobs. Checkpointable ones are stopped and wait again, and the rest finish."""
        with self._locked() as loop:
            nodes = loop.state.nodes
            if cluster not in (clusters := [each.name for each in nodes.fleet.clusters]):
                raise NoSuchError(f"There is no cluster '{cluster}'. {suggest(cluster, clusters)}")
            if (cluster, node) not in nodes and (cluster, node) not in loop.state.drained:
                raise NoSuchError(f"{cluster} has no node '{node}'. {suggest(node, nodes.names(cluster)[:50])}")
            loop.drain(cluster, node, drained)
            self.manager.run_once(loop)
            _check_recorded(loop, "change")

    # Questions.

    def job(self, id: str) -> JobView:
        with self._locked() as loop:
            return _view(loop.state, id)

    def why(self, id: str, order: Sequence[Entry] = ()) -> JobExplanation:
        """`order` is a recent list of all the queued jobs, which spares reading the queue again."""
        with self._locked() as loop:
            answer = _explain(loop.state, id, order)
        return self._with_events(answer)

    def ended(self, limit: int = 100, user: str | None = None) -> list[JobView]:
        """The newest first."""
        with self._locked() as loop:
            return loop.state.store.ended(limit, user)

    def runs(self) -> list[PastRun]:
        """Every run of every job, and those under way up to now."""
        with self._locked() as loop:
            recent = [*running_runs(loop.state), *loop.state.store.uncommitted_runs()]
        runs = [*recent, *all_runs(self.manager.database)]  # some may have ended and been stored meanwhile
        return list({(run.job, run.submit_time, run.billed_from or run.start): run for run in runs}.values())

    def status(self, estimates: bool = False) -> FleetStatus:
        """With `estimates`, waiting jobs have expected starts."""
        with self._locked() as loop:
            snapshot = FleetSnapshot(loop.state)
        status = snapshot.status(job_events(self.manager.database, _EVENTS_SHOWN))
        return replace(status, jobs=tuple(self.with_expected_starts(status.jobs))) if estimates else status

    def with_expected_starts(self, views: Iterable[JobView]) -> list[JobView]:
        listed, answer = list(views), []
        for first in range(0, len(listed), _STARTS_AT_ONCE):
            with self._locked() as loop:
                answer += with_starts(listed[first : first + _STARTS_AT_ONCE], loop.state.starts, loop.state.now)
        return answer

    def _with_events(self, answer: JobExplanation) -> JobExplanation:
        """Without those of an earlier job of the same name."""
        events = job_events(self.manager.database, _EVENTS_SHOWN, answer.job.id)[::-1]
        story = tuple(each for each in events if each.time >= answer.job.submit_time)
        return replace(answer, story=story, attempts=attempts_of(answer.job, story))


def _view(state: ControllerState, id: str) -> JobView:
    if view := job_view(state, state.records[id]) if id in state.records else state.store.ended_job(id):
        return view
    raise NoSuchError(f"There is no job '{id}'. `gpufleet status` lists them, and `export` has archived ones.")


def _explain(state: ControllerState, id: str, order: Sequence[Entry] = ()) -> JobExplanation:
    record = state.records.get(id)
    return explain(state, record, order) if record else JobExplanation(_view(state, id), ())


def _submitted_before(state: ControllerState, submission: Submission) -> JobExplanation | None:
    first = submission.key and state.store.job_with_key(submission.user, submission.key)
    return _explain(state, first) if first else None


def _admissible(state: ControllerState, record: JobRecord) -> JobRecord:
    """Refuses a job that can never run. A cluster that has never answered may yet turn out to have room."""
    all_known = all(state.workers[name].report for name in record.specs if name in state.workers)
    if all_known and (refusal := state.scheduler.refusal(state.constrained(record))):
        raise InputError(f"The job {refusal}.")
    return record


def _check_recorded(loop: ControlLoop, what: str) -> None:
    if loop.state.disk_full:
        raise DiskFullError(
            f"The service's disk is full, so this {what} is in force but not yet recorded. "
            "Repeat it if the service restarts before space is freed."
        )
