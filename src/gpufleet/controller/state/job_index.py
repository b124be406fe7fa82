"""Kept up as jobs change, so that totals, lists and searches need not read every job of a long queue."""

from collections import Counter

from gpufleet.backends.base import Phase
from gpufleet.controller.records import JobRecord
from gpufleet.model.job import Job


class JobIndex:
    """Each record is either `queued`, which is to say that it only waits for the scheduler, or one of the `others`."""

    def __init__(self) -> None:
        self.queued: dict[str, Job] = {}
        self.queued_gpus = Counter[str]()  # by team, in thousandths
        self.queued_jobs = Counter[str]()
        self.others: dict[str, JobRecord] = {}
        self.texts: dict[str, str] = {}  # each job's id, user, team and name, in lower case

    def update(self, record: JobRecord) -> None:
        job = record.job
        self._unqueue(job.id)
        self.texts[job.id] = f"{job.id} {job.user} {job.team} {job.name}".lower()
        if record.scheduled_as and record.managed and not record.run and record.phase is Phase.WAITING:
            self.others.pop(job.id, None)
            self.queued[job.id] = job
            self.queued_gpus[job.team] += job.request.gpus
            self.queued_jobs[job.team] += 1
        else:
            self.others[job.id] = record

    def remove(self, id: str) -> None:
        self._unqueue(id)
        self.others.pop(id, None)
        self.texts.pop(id, None)

    def _unqueue(self, id: str) -> None:
        if job := self.queued.pop(id, None):
            self.queued_gpus[job.team] -= job.request.gpus
            self.queued_jobs[job.team] -= 1
            if not self.queued_jobs[job.team]:
                del self.queued_gpus[job.team], self.queued_jobs[job.team]
