"""The Kubernetes backend.

Mirrors follow the cluster. `poll` sorts what has changed into nodes and jobs, and the launcher binds and evicts.
It keeps nothing on disk: what a restart needs is on the pods.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpufleet.backends.base import NAME_PREFIX, Backend, JobReport, JobSpec, Launch, Phase, Report, Setup, Submission
from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.backends.kubernetes.actions import Actions
from gpufleet.backends.kubernetes.api import Api, StatusError
from gpufleet.backends.kubernetes.asking import Asker
from gpufleet.backends.kubernetes.deadlines import set_deadline, take_back_retries
from gpufleet.backends.kubernetes.disruption import check_budgets, check_retries
from gpufleet.backends.kubernetes.events import Events
from gpufleet.backends.kubernetes.group import Group
from gpufleet.backends.kubernetes.inventory import Inventory
from gpufleet.backends.kubernetes.launcher import QUEUED, UNSCHEDULABLE, Launcher
from gpufleet.backends.kubernetes.manifest import job_for, template_of
from gpufleet.backends.kubernetes.mirror import Mirror
from gpufleet.backends.kubernetes.pod import DEADLINE, Pod
from gpufleet.backends.kubernetes.reports import STOPPED, obstacle_of, of_job, report_of
from gpufleet.backends.kubernetes.roster import Roster
from gpufleet.backends.kubernetes.volumes import Volumes
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.formats.kubernetes import SCHEDULER_PLUGINS, VOLCANO, Object
from gpufleet.model.errors import InputError

log = logging.getLogger("gpufleet.live")

_POD_GROUPS = {SCHEDULER_PLUGINS: "v1alpha1", VOLCANO: "v1beta1"}
_BETWEEN_LOOKS = 0.02  # so that a burst of changes is taken together
_BETWEEN_PINGS, _PING_TIMEOUT = 2.0, 8.0  # a watch that has been cut off is silent, and so is a quiet one


class KubernetesBackend(Backend):
    parallel = 16

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.settings, KubernetesSection)
        self._settings = settings = setup.settings
        self._api = api = Api(settings, lambda: setup.leading() and not setup.shadow)
        core = ("nodes", "pods", "persistentvolumeclaims", "persistentvolumes")
        self._mirrors = {kind: Mirror(api, f"/api/v1/{kind}", setup.wake, settings.resync) for kind in core}
        self._mirrors["jobs"] = Mirror(api, "/apis/batch/v1/jobs", setup.wake, settings.resync)
        for group, version in _POD_GROUPS.items():
            path = f"/apis/{group}/{version}/podgroups"
            self._mirrors[group] = Mirror(api, path, setup.wake, settings.resync, optional=True)
        self._events = Events(api, settings.scheduler_name)
        self._actions = Actions(api, self._mirrors["pods"], self._mirrors["jobs"], self._events)
        self._inventory, self._volumes = Inventory(setup.clouds, settings.levels, self._is_ours), Volumes()
        self._asker = Asker(self._inventory, self._volumes, setup.clouds)
        self._roster = Roster(self._is_ours, settings.scheduler_name)
        self._launcher = Launcher(api, self._inventory, self._actions)
        self._incomplete: dict[str, Launch] = {}  # running gangs with a replacement pod that has found no room
        self._groups: dict[str, Group] = {}
        self._reports: dict[str, JobReport] = {}
        self._names_in: dict[str, list[str]] = {}  # each family
        self._looked_at = self._pinged_at = 0.0

    def poll(self) -> Report:
        changed = self._refresh()
        if not self.setup.shadow and self.setup.leading() and self._reconcile(changed):
            self._reconcile(self._refresh())
            self._refresh()
        return Report(self._inventory.reports(), dict(self._reports))

    def _refresh(self) -> list[Group]:
        """Bring the reports up to date, and return the jobs that have changed."""
        self._catch_up()
        self._take_changes()
        families = dict(self._roster.regroup())
        # All go before any comes, since a pod beyond its gang's size changes family as it is bound.
        earlier = {name: self._reports.pop(name, None) for each in families for name in self._names_in.pop(each, ())}
        for name in earlier:
            self._groups.pop(name, None)
        for family, groups in families.items():
            for group in groups:
                if report := self._report(group, earlier.get(group.name)):
                    self._groups[group.name], self._reports[group.name] = group, report
                    self._names_in.setdefault(family, []).append(group.name)
        return [group for groups in families.values() for group in groups]

    def _reconcile(self, changed: list[Group]) -> bool:
        """Make the changes that need no decision, and return whether there were any."""
        acted = False
        for group in changed:
            if group.job and not group.job_gone:
                self._roster.dirty.add(group.name)  # so that it is tried again if the API server does not answer
                try:
                    acted |= take_back_retries(self._actions, group.job, group.finished)
                    if group.is_past_deadline and not group.suspended:
                        self._actions.suspend(group.job, True)
                        acted = True
                except RefusedError as refusal:
                    log.warning("cannot update the Job %s: %s", group.name, refusal)
                self._roster.dirty.discard(group.name)
        # A running gang gets room that has come free before the scheduler hears of it.
        for name, launch in list(self._incomplete.items()):
            del self._incomplete[name]
            if (waiting := self._groups.get(name)) and waiting.seated and waiting.unbound:
                self.start(launch)
                acted |= name not in self._incomplete
        return acted

    def read(self, submission: Submission) -> JobSpec:
        try:
            job = self._job_for(submission)
            if obstacle := obstacle_of(pods := template_of(job)):
                raise ValueError(obstacle)
            return of_job(self._asker.ask("", pods), job)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"The Job cannot be placed: {str(error).rstrip('.')}.") from None
        except (LookupError, TypeError, AttributeError):
            raise InputError("The manifest is no valid Job. Try it with `kubectl create --dry-run=server`.") from None

    def dry_run(self, submission: Submission) -> None:
        try:
            self._actions.create(self._job_for(submission), dry_run=True)
        except StatusError as error:
            kind = ForbiddenError if error.status == 403 else InputError
            raise kind(f"{self.setup.name} refuses the Job: {error}") from None

    def create_held(self, name: str, submission: Submission) -> None:
        self._actions.create(self._job_for(submission, name))

    def start(self, launch: Launch) -> None:
        group = self._managed(launch.job)
        self._incomplete.pop(group.name, None)
        try:
            self._launcher.start(group, launch, self._asker)
        except RefusedError as refusal:
            if not group.seated:
                raise
            self._wait_or_stop(group, launch, f"its gang is running, but {refusal}")

    def _wait_or_stop(self, group: Group, launch: Launch, why: str) -> None:
        """A replacement pod cannot be bound. The other pods keep their nodes, unless they lose nothing by leaving."""
        if self._reports[group.name].spec.job.checkpointable:
            with suppress(RefusedError):
                self.check_stop(group.name)
                self.stop(group.name, why)
                return
        if not launch.cloud:
            self._incomplete[group.name] = launch
        with suppress(RefusedError):
            for pod in group.unbound:
                self._actions.explain(pod, QUEUED if self.setup.clouds else UNSCHEDULABLE, why)

    def extend(self, job: str, deadline: float) -> None:
        """Only pods that have no deadline yet can be given one."""
        group = self._managed(job)
        if any(float(pod.marks.get(DEADLINE, deadline)) < deadline for pod in group.seated):
            raise RefusedError("Kubernetes cannot extend a pod's deadline")
        if pods := [pod for pod in group.seated if DEADLINE not in pod.marks]:
            try:
                set_deadline(self._actions, group, pods, deadline)
            except RefusedError as refusal:  # which is no reason to stop a job that is paid for
                log.warning("%s has no deadline while the service is down: %s", job, refusal)

    def check_stop(self, job: str) -> None:
        self.check_stop_with(job, ())

    def check_stop_with(self, job: str, others: Sequence[str]) -> None:
        group = self._managed(job)
        also = [pod for name in others if name in self._groups for pod in self._groups[name].seated]
        if not group.job:
            check_retries(self._roster.owners, group.seated, also)
        check_budgets(self._api, group.seated, also)
        for pod in group.seated:
            self._actions.evict(pod, "", dry_run=True)

    def stop(self, job: str, why: str) -> None:
        group = self._managed(job)
        self._incomplete.pop(job, None)
        self._launcher.stop(group, why)
        if not group.job:
            self._roster.await_heirs(group)

    def cancel(self, job: str) -> None:
        """Pods that were not submitted through us are evicted. A controller may make them again."""
        self._roster.await_none(job)
        self._incomplete.pop(job, None)
        if group := self._groups.get(job):
            if group.job:
                self._actions.delete(group.job)
            else:
                self._launcher.evict([*group.seated, *group.unbound], "it was cancelled")

    def set_pending_reason(self, job: str, why: str) -> None:
        if not (group := self._groups.get(job)) or group.wants_machines:
            return
        if group.job:
            self._events.add("Job", group.job, QUEUED, why)
        for pod in () if group.job else group.unbound:
            if not pod.spec.get("schedulingGates"):  # the API server has said so itself
                self._actions.explain(pod, QUEUED if self.setup.clouds else UNSCHEDULABLE, why)

    def forget(self, job: str) -> None:
        self._roster.forget(job)

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()
        self._events.close()
        self._api.close()

    def _catch_up(self) -> None:
        if not self._looked_at:
            self._events.start()
            for mirror in self._mirrors.values():
                mirror.start()
        time.sleep(max(self._looked_at + _BETWEEN_LOOKS - time.monotonic(), 0))
        self._looked_at = time.monotonic()
        if self._looked_at > self._pinged_at + _BETWEEN_PINGS:
            try:
                self._api.get("/version", _PING_TIMEOUT)
            except UnreachableError:
                for mirror in self._mirrors.values():
                    mirror.restart()
                raise
            self._pinged_at = time.monotonic()
        for mirror in self._mirrors.values():
            mirror.catch_up()

    def _take_changes(self) -> None:
        """Pods are fetched first, so that no pod is seen without the Job that made it."""
        pods = [(Pod(thing), gone) for thing, gone in self._mirrors["pods"].changes()]
        changes = {kind: mirror.changes() for kind, mirror in self._mirrors.items() if kind != "pods"}
        if self._inventory.take_nodes(changes["nodes"]):
            self._asker = Asker(self._inventory, self._volumes, self.setup.clouds, self._asker)
            self._roster.touch(lambda pod: not pod.finished)
        if self._volumes.take([*changes["persistentvolumeclaims"], *changes["persistentvolumes"]]):
            self._roster.touch(lambda pod: pod.claims)
        self._roster.take_jobs(changes["jobs"])
        for convention in _POD_GROUPS:
            self._roster.take_pod_groups(convention, changes[convention])
        for pod, gone in pods:
            self._inventory.take_pod(pod, gone)
        self._roster.take_pods(pods)

    def _report(self, group: Group, earlier: JobReport | None) -> JobReport | None:
        report = report_of(group, self._inventory, self._asker, self._roster.owners)
        if earlier and (not report or report.phase.ended) and self._roster.is_awaited(group.name):
            return replace(earlier, phase=Phase.HELD, tasks=(), note=STOPPED, unfinished=False)
        return report

    def _is_ours(self, pod: Pod) -> bool:
        named: bool = pod.spec.get("schedulerName") == self._settings.scheduler_name
        return named or (self.setup.shadow and bool(pod.accelerators))

    def _managed(self, name: str) -> Group:
        group = self._groups.get(name)
        if group is None or not group.managed:
            raise RefusedError(f"{self.setup.name} has no pods of {name} that name this scheduler")
        return group

    def _job_for(self, submission: Submission, name: str = f"{NAME_PREFIX}dry-run") -> Object:
        return job_for(name, submission, self._settings)
