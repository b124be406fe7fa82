"""Keeps a job out of the queues until the jobs that it depends on have ended."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from gpufleet.model.decisions import Blocked, Queued
from gpufleet.model.job import Job
from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.queue import Entry

FIRST_DEPENDENT_CLASS = -2
"""Each job that waits for others is reported as a request class of its own, numbered downwards from this."""


@dataclass(slots=True)
class _Dependent:
    job: Job
    request_class: int
    parents: dict[str, None]  # that have not ended


class Dependencies(Feature):
    """As in Slurm, such a job blocks nobody and gains no age. The policy meets it as if it were submitted when its
    last parent ends, however that ends. A job that the scheduler does not have counts as ended.
    """

    def __init__(self, parts: SchedulerParts, submit: Callable[[Job], None]) -> None:
        super().__init__(parts)
        self._submit = submit
        self._dependents: dict[str, _Dependent] = {}
        self._children: dict[str, list[str]] = {}
        self._classes = count(FIRST_DEPENDENT_CLASS, -1)

    def __contains__(self, job: str) -> bool:
        return job in self._dependents

    def defer(self, job: Job) -> bool:
        """Whether the job must wait for another. If so, it is submitted later."""
        parents = {each: None for each in job.depends_on if each in self.state.entries or each in self._dependents}
        if parents:
            dependent = self._dependents[job.id] = _Dependent(job, next(self._classes), parents)
            for parent in parents:
                self._children.setdefault(parent, []).append(job.id)
            self.decisions.append(Queued(job.id, dependent.request_class))
            self.decisions.append(Blocked(dependent.request_class, self.reason(job.id)))
        return bool(parents)

    def reason(self, job: str) -> Reason:
        return Reason(Cause.DEPENDENCY, other=next(iter(self._dependents[job].parents)))

    def update(self, job: Job) -> None:
        """It goes on waiting for the same jobs."""
        self._dependents[job.id].job = job

    def cancel(self, job: str) -> None:
        del self._dependents[job]
        self._release_children_of(job)

    def on_end(self, entry: Entry) -> None:
        if entry.job.id in self._children:
            self._release_children_of(entry.job.id)

    def _release_children_of(self, job: str) -> None:
        ended = deque([job])
        while ended:
            parent = ended.popleft()
            for child in self._children.pop(parent, ()):
                dependent = self._dependents.get(child)
                if dependent is None or parent not in dependent.parents:  # it was cancelled
                    continue
                was_named = self.reason(child).other == parent
                del dependent.parents[parent]
                if not dependent.parents:
                    del self._dependents[child]
                    self._submit(replace(dependent.job, submit_time=self.state.now))
                    if child not in self.state.entries:  # it can never fit
                        ended.append(child)
                elif was_named:
                    self.decisions.append(Blocked(dependent.request_class, self.reason(child)))
