"""Shadow mode: a backend that changes nothing, and compares our decisions with those of the present scheduler."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from gpufleet.backends.base import Backend, JobReport, JobSpec, Launch, Phase, Report, Submission
from gpufleet.backends.errors import RefusedError
from gpufleet.controller.views import ShadowDecision
from gpufleet.controller.wording import where

MOST_DECISIONS = 500
_DECISION_TIMEOUT = 10.0
_NOT_STARTED = (Phase.HELD, Phase.WAITING)


class ShadowBackend(Backend):
    """A job that starts before we have decided on it is reported as waiting until we have, so that the two compare."""

    start_timeout = math.inf

    def __init__(self, backend: Backend) -> None:
        settings = backend.setup.settings.model_copy(update={"routes_command": None})
        super().__init__(replace(backend.setup, settings=settings))
        self.interval, self.counts = backend.interval, Counter[str]()
        self._backend = backend
        self._recent: dict[tuple[str, str], ShadowDecision] = {}
        self._reported: Mapping[str, JobReport] | None = None
        self._decided: dict[str, Launch | str] = {}  # for each waiting job, its start or why it should wait
        self._undecided_since: dict[str, float] = {}

    @property
    def decisions(self) -> list[ShadowDecision]:
        """The newest first. For any thread."""
        return list(self._recent.values())[::-1]

    def poll(self) -> Report:
        report = self._backend.poll()
        jobs = {name: self._as_reported(name, job) for name, job in report.jobs.items()}
        waiting = {name for name, job in jobs.items() if job.phase is Phase.WAITING}
        # A gang is held while its pods are being created, and is not decided on again afterwards.
        not_started = {name for name, job in jobs.items() if job.phase in _NOT_STARTED}
        self._decided = {name: each for name, each in self._decided.items() if name in not_started}
        self._undecided_since = {name: each for name, each in self._undecided_since.items() if name in waiting}
        self._reported = jobs
        return replace(report, jobs=jobs)

    def _as_reported(self, name: str, job: JobReport) -> JobReport:
        if self._reported is None or not job.managed or job.phase not in (Phase.STARTING, Phase.RUNNING):
            return job
        if (before := self._reported.get(name)) and before.phase not in _NOT_STARTED:
            return job
        if name in self._decided:
            self._compare(name, self._decided[name], job)
        elif time.monotonic() < self._undecided_since.setdefault(name, time.monotonic()) + _DECISION_TIMEOUT:
            return JobReport(job.spec, Phase.WAITING)
        return job

    def _compare(self, name: str, decided: Launch | str, job: JobReport) -> None:
        theirs = f"started {where(self.setup.name, job.tasks)}" if job.tasks else "started in a cloud"
        if isinstance(decided, Launch):
            ours, same = self._in_words(decided), {t.node for t in decided.tasks} == {t.node for t in job.tasks}
        else:
            ours, same = f"wait: {decided}", False
        self._record(name, "start", ours, theirs, same)
        self.counts["shadow-same" if same else "shadow-different"] += 1

    def start(self, launch: Launch) -> None:
        if self._is_waiting(launch.job):
            self._decided[launch.job] = launch
            self._record(launch.job, "start", self._in_words(launch), "still waits")

    def set_pending_reason(self, job: str, why: str) -> None:
        if self._is_waiting(job):
            self._decided[job] = why

    def stop(self, job: str, why: str) -> None:
        self._record(job, "stop", f"stop: {why}", "runs on")
        raise RefusedError("shadow mode changes nothing")

    def create_held(self, name: str, submission: Submission) -> None: ...

    def extend(self, job: str, deadline: float) -> None: ...

    def cancel(self, job: str) -> None: ...

    def read(self, submission: Submission) -> JobSpec:
        return self._backend.read(submission)

    def dry_run(self, submission: Submission) -> None:
        self._backend.dry_run(submission)

    def forget(self, job: str) -> None:
        self._backend.forget(job)

    def close(self) -> None:
        self._backend.close()

    def _is_waiting(self, name: str) -> bool:
        job = (self._reported or {}).get(name)
        return job is not None and job.phase is Phase.WAITING

    def _in_words(self, launch: Launch) -> str:
        return f"start in {launch.cloud}" if launch.cloud else f"start {where(self.setup.name, launch.tasks)}"

    def _record(self, name: str, action: str, ours: str, theirs: str, same: bool = False) -> None:
        self._recent.pop((name, action), None)
        self._recent[name, action] = ShadowDecision(time.time(), f"{self.setup.name}/{name}", ours, theirs, same)
        if len(self._recent) > MOST_DECISIONS:
            del self._recent[next(iter(self._recent))]
