"""The pods that make up one job, and the phase that they put it in."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpufleet.backends.base import Phase
from gpufleet.backends.kubernetes.state.pod import DEADLINE, Pod
from gpufleet.backends.kubernetes.state.restarts import retries_left
from gpufleet.formats.objects import parse_timestamp
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX, job_ending
from gpufleet.translate.kubernetes.objects import Object, annotations_of

AWAITS_AUTOSCALER = "it waits for machines in "
"""The start of the message on a pod that is marked Unschedulable so that an autoscaler adds nodes."""


@dataclass
class Workload:
    """One pod, a gang, or a `job` that was submitted through gpufleet.

    `missing` pods must be created before any is bound. `hold_reason` says why it must not be placed.
    """

    name: str
    managed: bool = True
    job: Object | None = None
    job_gone: bool = False
    team: str = ""
    time_limit: float | None = None  # that an owner of its pods sets
    restartable: bool = True
    size: int = 0  # of a gang
    shrunk: bool = False  # some members have ended, and no pod will take their places
    missing: int = 0
    hold_reason: str = ""
    waits_for_pods: bool = False  # of its gang, so that more nodes would not help
    expects_replacements: bool = False  # its controller is expected to recreate its pods
    awaits_volumes: bool = False  # it has been placed, and its claims are being bound
    unbound: list[Pod] = field(default_factory=list)
    bound: list[Pod] = field(default_factory=list)
    terminating: list[Pod] = field(default_factory=list)  # bound, and being deleted
    finished: list[Pod] = field(default_factory=list)
    disrupted: list[Pod] = field(default_factory=list)  # ended by an eviction, or by our deadline

    def add(self, pods: Iterable[Pod]) -> None:
        for pod in sorted(pods, key=lambda pod: pod.order):
            if pod.finished:
                evicted = pod.condition("DisruptionTarget").get("status") == "True"
                (self.disrupted if evicted or (pod.met_deadline and pod.controller) else self.finished).append(pod)
            elif pod.node:
                (self.terminating if pod.terminating else self.bound).append(pod)
            elif not pod.terminating:
                self.unbound.append(pod)

    @property
    def pods(self) -> list[Pod]:
        """Those that it has now, or else the last that it had."""
        return [*self.bound, *self.unbound] or self.terminating or self.finished or self.disrupted

    @property
    def suspended(self) -> bool:
        return self.job is not None and bool(self.job["spec"].get("suspend"))

    @property
    def is_past_deadline(self) -> bool:
        """It is a submitted Job whose rented pods have left, and whose machines are no longer paid for."""
        deadline = annotations_of(self.job).get(DEADLINE) if self.job else None
        if not deadline or self.bound or self.terminating or self.job_gone or job_ending(self.job):
            return False
        met = any(pod.met_deadline and pod.annotations.get(DEADLINE) == deadline for pod in self.disrupted)
        return met or time.time() >= float(deadline)

    @property
    def left_at(self) -> float | None:
        """When its last pod ended, if the kubelet has said."""
        ends = _terminations([*self.finished, *self.disrupted])
        return max((parse_timestamp(end["finishedAt"]) for end in ends if end.get("finishedAt")), default=None)

    @property
    def awaits_autoscaler(self) -> bool:
        return any(
            pod.condition("PodScheduled").get("message", "").startswith(AWAITS_AUTOSCALER) for pod in self.unbound
        )

    @property
    def phase(self) -> Phase | None:
        """None if no pod or Job is left."""
        if self.job is not None:
            return self._phase_of_job()
        if self.bound:
            return Phase.STARTING if self.unbound else Phase.RUNNING
        if self.terminating:
            return Phase.STOPPING
        if self.unbound:
            has_begun = self.awaits_autoscaler or self.awaits_volumes
            return Phase.STARTING if has_begun else Phase.HELD if self.hold_reason else Phase.WAITING
        if self.expects_replacements and self.disrupted:
            return Phase.HELD
        if self.finished:
            return Phase.SUCCEEDED if all(pod.succeeded for pod in _latest(self.finished)) else Phase.FAILED
        return None

    @property
    def started(self) -> float | None:
        times = (pod.condition("PodScheduled").get("lastTransitionTime") for pod in self.bound)
        return min(map(parse_timestamp, filter(None, times)), default=None)

    @property
    def ending(self) -> tuple[str, float | None]:
        """Why it failed, if it did, and when it ended."""
        if condition := job_ending(self.job):
            why = condition.get("message", "") if condition["type"] == "Failed" else ""
            return why, parse_timestamp(condition["lastTransitionTime"])
        statuses = [pod.raw["status"] for pod in _latest(self.finished)]
        faults = [f"exit code {end['exitCode']}" for end in _terminations(_latest(self.finished)) if end["exitCode"]]
        faults += [status["message"] for status in statuses if status["phase"] == "Failed" and "message" in status]
        return next(iter(faults), ""), self.left_at

    def _phase_of_job(self) -> Phase | None:
        assert self.job
        ending, holds = job_ending(self.job), self.bound or self.terminating
        if ending and not holds:
            return Phase.SUCCEEDED if ending["type"] == "Complete" else Phase.FAILED
        if self.job_gone and not holds:
            return None
        if self.is_past_deadline and (self.unbound or not self.suspended):
            return Phase.HELD
        if ending or self.job_gone or retries_left(self.job) < 0 or (self.suspended and (holds or self.unbound)):
            return Phase.STOPPING
        if self.suspended:
            return Phase.HELD if self.hold_reason else Phase.WAITING
        return Phase.RUNNING if self.bound and not self.unbound else Phase.STARTING


def _latest(pods: Iterable[Pod]) -> Iterable[Pod]:
    """Without those of an Indexed Job that a retry has replaced."""
    by_age = sorted(pods, key=lambda pod: (pod.created, pod.succeeded))
    return {(pod.controller.get("uid"), pod.annotations.get(COMPLETION_INDEX, pod.uid)): pod for pod in by_age}.values()


def _terminations(pods: Iterable[Pod]) -> list[Object]:
    containers = (each for pod in pods for each in pod.raw["status"].get("containerStatuses") or ())
    return [end for each in containers if (end := (each.get("state") or {}).get("terminated"))]
