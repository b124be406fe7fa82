"""The Kubernetes backend.

Informers watch the cluster. `poll` applies their changes to the node cache and the pod grouper, and the binder binds
and evicts. The backend keeps nothing on disk: what a restart needs is in the pods' annotations.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from gpufleet.backends.base import NAME_PREFIX, Backend, JobReport, JobSpec, Launch, Phase, Report, Setup, Submission
from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.backends.kubernetes.binder import QUEUED, UNSCHEDULABLE, Binder
from gpufleet.backends.kubernetes.client.api import Api, StatusError
from gpufleet.backends.kubernetes.client.custom_kinds import CustomKinds
from gpufleet.backends.kubernetes.client.events import EventRecorder
from gpufleet.backends.kubernetes.client.informer import Change, Informer
from gpufleet.backends.kubernetes.deadlines import remove_extra_retries, set_deadline
from gpufleet.backends.kubernetes.device_writer import DeviceWriter
from gpufleet.backends.kubernetes.disruption import check_budgets, check_retries
from gpufleet.backends.kubernetes.job_specs import JobSpecBuilder, unplaced_spec
from gpufleet.backends.kubernetes.reports import STOPPED, blocker_of, report_of, with_job_settings
from gpufleet.backends.kubernetes.rights import CUSTOM_KINDS, WATCHED
from gpufleet.backends.kubernetes.rules.pods import PodRules
from gpufleet.backends.kubernetes.rules.volume_binder import VolumeBinder
from gpufleet.backends.kubernetes.rules.volumes import Volumes
from gpufleet.backends.kubernetes.state.devices.claims import DRA_KINDS
from gpufleet.backends.kubernetes.state.devices.users import DeviceUsers
from gpufleet.backends.kubernetes.state.grouper import PodGrouper
from gpufleet.backends.kubernetes.state.manifest import job_for, template_of
from gpufleet.backends.kubernetes.state.membership import Membership
from gpufleet.backends.kubernetes.state.node_cache import NodeCache
from gpufleet.backends.kubernetes.state.pod import DEADLINE, Pod
from gpufleet.backends.kubernetes.state.sweeps import could_fit
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.backends.kubernetes.time_limits import restore_time_limit
from gpufleet.backends.kubernetes.volcano import VolcanoStatus
from gpufleet.backends.kubernetes.writer import ApiWriter
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.translate.kubernetes.gangs.pod_groups import VOLCANO_POD_GROUP
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.queues import team_of
from gpufleet.translate.kubernetes.related import RESOURCE_QUOTA
from gpufleet.translate.kubernetes.topology import KUEUE_TOPOLOGY

log = logging.getLogger("gpufleet.live")

_MIN_POLL_INTERVAL = 0.02  # seconds, so that a burst of changes is handled together
_PING_INTERVAL, _PING_TIMEOUT = 2.0, 8.0  # a broken watch cannot be told from a quiet one


class KubernetesBackend(Backend):
    parallel = 16
    resizes_jobs = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.settings, KubernetesSection)
        self._settings = settings = setup.settings
        self._api = api = Api(settings, lambda: setup.leading() and not setup.shadow)
        self._informers = {
            kind: Informer(api, path, setup.wake, settings.resync, optional=kind in DRA_KINDS)
            for kind, path in WATCHED.items()
        }
        self._custom = CustomKinds(
            api, CUSTOM_KINDS, lambda path: Informer(api, path, setup.wake, settings.resync, True)
        )
        self._events = EventRecorder(api, settings.scheduler_name)
        self._writer = ApiWriter(api, self._informers["pods"], self._informers["jobs"], self._events)
        self._nodes, self._volumes = NodeCache(setup.clouds, settings.levels, self._is_ours), Volumes()
        self._specs = JobSpecBuilder(self._nodes, self._volumes, setup.clouds)
        self._fleet, self._membership = Fleet(()), Membership(self._could_fit)
        self._grouper = PodGrouper(self._is_ours, settings.scheduler_name, self._membership)
        self._volcano = VolcanoStatus(api, self._membership.objects, settings.scheduler_name)
        self._devices = DeviceWriter(api, self._informers["resourceclaims"], self._nodes.devices)
        self._device_users = DeviceUsers()
        self._rules = PodRules(self._nodes, self._volumes)
        self._volume_binder = VolumeBinder(api, self._volumes, self._informers)
        self._binder = Binder(api, self._nodes, self._writer, self._devices, self._rules, self._volume_binder)
        self._incomplete: dict[str, Launch] = {}  # running gangs with a replacement pod that has found no room
        self._workloads: dict[str, Workload] = {}
        self._reports: dict[str, JobReport] = {}
        self._names_by_key: dict[str, list[str]] = {}  # the jobs of each key of the grouper
        self._polled_at = self._pinged_at = 0.0
        self._identity = ""

    def poll(self) -> Report:
        changed = self._refresh()
        if not self.setup.shadow and self.setup.leading() and self._reconcile(changed):
            self._reconcile(self._refresh())
            self._refresh()
        if self.setup.shadow:
            self._nodes.devices.ended.clear()
        nodes = self._nodes.reports(self.setup.label_keys())
        return Report(nodes, dict(self._reports), self._identity, hosts=self._rules.hosts.report())

    def _refresh(self) -> list[Workload]:
        """Bring the reports up to date, and return the jobs that have changed."""
        self._wait_for_sync()
        self._apply_changes()
        keys = dict(self._grouper.regroup())
        # Remove all before adding any, since a pod beyond its gang's size changes its key when it is bound.
        earlier = {name: self._reports.pop(name, None) for each in keys for name in self._names_by_key.pop(each, ())}
        for name in earlier:
            self._workloads.pop(name, None)
        for key, workloads in keys.items():
            self._device_users.update(key, workloads)
            for workload in workloads:
                if report := self._report(workload, earlier.get(workload.name)):
                    self._workloads[workload.name], self._reports[workload.name] = workload, report
                    self._names_by_key.setdefault(key, []).append(workload.name)
        return [workload for workloads in keys.values() for workload in workloads]

    def _reconcile(self, changed: list[Workload]) -> bool:
        """Make the changes that need no scheduling decision, and return whether there were any."""
        acted = self._devices.release_ended(self._is_ours)
        self._volcano.update(changed)
        for workload in changed:
            if workload.job and not workload.job_gone:
                self._grouper.dirty.add(workload.name)  # so that it is tried again if the API server does not answer
                try:
                    acted |= remove_extra_retries(self._writer, workload.job, workload.finished)
                    acted |= restore_time_limit(self._writer, workload.job)
                    if workload.is_past_deadline and not workload.suspended:
                        self._writer.suspend(workload.job)
                        acted = True
                except RefusedError as refusal:
                    log.warning("cannot update the Job %s: %s", workload.name, refusal)
                self._grouper.dirty.discard(workload.name)
        # A running gang's replacement pods get freed resources before the scheduler sees them.
        for name, launch in list(self._incomplete.items()):
            del self._incomplete[name]
            if (waiting := self._workloads.get(name)) and waiting.bound and waiting.unbound:
                self.start(launch)
                acted |= name not in self._incomplete
        return acted

    def read(self, submission: Submission) -> JobSpec:
        try:
            job = self._job_for(submission)
            if blocker := blocker_of(pods := template_of(job)):
                raise ValueError(blocker)
            team = team_of(pods[0].team, pods[0].namespace, {queue.name for queue in self.setup.fleet().queues})
            return with_job_settings(self._specs.build("", pods), job, team)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"The Job cannot be placed: {str(error).rstrip('.')}.") from None
        except (LookupError, TypeError, AttributeError):
            raise InputError("The manifest is no valid Job. Try it with `kubectl create --dry-run=server`.") from None

    def dry_run(self, submission: Submission) -> None:
        try:
            self._writer.create(self._job_for(submission), dry_run=True)
        except StatusError as error:
            kind = ForbiddenError if error.status == 403 else InputError
            raise kind(f"{self.setup.name} refuses the Job: {error}") from None

    def create_held(self, name: str, submission: Submission) -> None:
        self._writer.create(self._job_for(submission, name))

    def start(self, launch: Launch) -> None:
        workload = self._managed(launch.job)
        self._incomplete.pop(workload.name, None)
        try:
            self._binder.start(workload, launch, self._specs)
        except RefusedError as refusal:
            if not workload.bound:
                raise
            self._wait_or_stop(workload, launch, f"its gang is running, but {refusal}")

    def _wait_or_stop(self, workload: Workload, launch: Launch, why: str) -> None:
        """A replacement pod cannot be bound. A checkpointable gang is stopped; any other keeps its nodes."""
        if self._reports[workload.name].spec.job.checkpointable:
            with suppress(RefusedError):
                self.check_stop(workload.name)
                self.stop(workload.name, why)
                return
        if not launch.cloud:
            self._incomplete[workload.name] = launch
        with suppress(RefusedError):
            for pod in workload.unbound:
                self._writer.set_unscheduled(pod, QUEUED if self.setup.clouds else UNSCHEDULABLE, why)

    def extend(self, job: str, deadline: float) -> None:
        """Only pods that have no deadline yet can be given one."""
        workload = self._managed(job)
        if any(float(pod.annotations.get(DEADLINE, deadline)) < deadline for pod in workload.bound):
            raise RefusedError("Kubernetes cannot extend a pod's deadline")
        if pods := [pod for pod in workload.bound if DEADLINE not in pod.annotations]:
            try:
                set_deadline(self._writer, workload, pods, deadline)
            except RefusedError as refusal:  # which is no reason to stop a job that is paid for
                log.warning("%s has no deadline while the service is down: %s", job, refusal)

    def check_stop(self, job: str) -> None:
        self.check_stop_with(job, ())

    def check_stop_with(self, job: str, others: Sequence[str], by_priority_class: bool = False) -> None:
        workload = self._managed(job)
        also = [pod for name in others if name in self._workloads for pod in self._workloads[name].bound]
        if not workload.job and not by_priority_class:
            check_retries(self._grouper.owners, workload.bound, also)
        check_budgets(self._api, workload.bound, also)
        for pod in workload.bound:
            self._writer.evict(pod, "", dry_run=True)

    def stop(self, job: str, why: str) -> None:
        workload = self._managed(job)
        self._incomplete.pop(job, None)
        self._binder.stop(workload, why)
        if not workload.job:
            self._grouper.expect_replacements(workload)

    def cancel(self, job: str) -> None:
        """Pods that were not submitted through us are evicted. A controller may make them again."""
        self._grouper.stop_expecting(job)
        self._incomplete.pop(job, None)
        if workload := self._workloads.get(job):
            if workload.job:
                self._writer.delete(workload.job)
            else:
                self._binder.evict([*workload.bound, *workload.unbound], "it was cancelled")

    def set_pending_reason(self, job: str, why: str) -> None:
        self._show_reason(job, QUEUED if self.setup.clouds else UNSCHEDULABLE, why)

    def set_held_by_limit(self, job: str, why: str) -> None:
        self._show_reason(job, QUEUED, why)

    def _show_reason(self, job: str, reason: str, why: str) -> None:
        if not (workload := self._workloads.get(job)) or workload.awaits_autoscaler:
            return
        self._devices.release(workload.unbound)  # which a start that was cut short has left reserved
        if workload.job:
            self._events.add("Job", workload.job, QUEUED, why)
        for pod in () if workload.job else workload.unbound:
            if not pod.spec.get("schedulingGates"):  # the API server reports the gates itself
                self._writer.set_unscheduled(pod, QUEUED if workload.waits_for_pods else reason, why)

    def forget(self, job: str) -> None:
        self._grouper.forget(job)

    def close(self) -> None:
        for informer in self._all_informers():
            informer.close()
        self._events.close()
        self._api.close()

    def _wait_for_sync(self) -> None:
        if not self._polled_at:
            self._events.start()
            for informer in self._informers.values():
                informer.start()
        time.sleep(max(self._polled_at + _MIN_POLL_INTERVAL - time.monotonic(), 0))
        self._polled_at = time.monotonic()
        if self._polled_at > self._pinged_at + _PING_INTERVAL:
            try:
                self._api.get("/version", _PING_TIMEOUT)
                self._identity = self._read_identity()
                self._custom.discover(_PING_TIMEOUT)
            except UnreachableError:
                for informer in self._all_informers():
                    informer.restart()
                raise
            self._pinged_at = time.monotonic()
        for informer in self._all_informers():
            informer.wait_for_sync()

    def _all_informers(self) -> list[Informer]:
        return [*self._informers.values(), *self._custom.informers.values()]

    def _read_identity(self) -> str:
        """The UID of kube-system, which lasts as long as the cluster. Roles that were applied earlier cannot get it."""
        with suppress(StatusError):
            return str(self._api.get("/api/v1/namespaces/kube-system", _PING_TIMEOUT)["metadata"]["uid"])
        return ""

    def _apply_changes(self) -> None:
        """Pods are fetched first, so that no pod is seen before the Job that created it."""
        pods = [(Pod(raw), gone) for raw, gone in self._informers["pods"].changes()]
        for pod, _ in pods:
            if not self._is_ours(pod):
                pod.hold_nominated_node()
        changes = {kind: list(informer.changes()) for kind, informer in self._informers.items() if kind != "pods"}
        if self._nodes.update_nodes(changes, pods) | self._update_fleet():
            self._specs = JobSpecBuilder(self._nodes, self._volumes, self.setup.clouds, self._specs)
            self._grouper.review_sweeps()
            self._grouper.mark_dirty(lambda pod: not pod.finished)
        if changed := self._rules.update(changes, pods) | self._volume_binder.update(pods):
            self._grouper.mark_dirty(lambda pod: pod.uid in changed)
        self._update_owners(list(changes["jobs"]), changes["resourcequotas"])
        for pod, gone in pods:
            self._nodes.update_pod(pod, gone)
        self._grouper.update_pods(pods)
        self._grouper.dirty |= self._device_users.affected_by(self._nodes.take_device_changes())

    def _update_fleet(self) -> bool:
        """Returns whether the fleet file has changed."""
        before, self._fleet = self._fleet, self.setup.fleet()
        if changed := before is not self._fleet:
            self._membership.teams = frozenset(queue.name for queue in self._fleet.queues)
        return changed

    def _update_owners(self, jobs: list[Change], quotas: Iterable[Change]) -> None:
        for kind, informer in self._custom.informers.items():
            if kind is KUEUE_TOPOLOGY:
                self._nodes.update_topologies(informer.changes())
                continue
            self._grouper.update_objects(kind, changes := list(informer.changes()))
            for change in changes if kind is VOLCANO_POD_GROUP else ():
                self._volcano.see_group(*change)
        self._grouper.update_objects(RESOURCE_QUOTA, quotas)
        self._grouper.update_jobs(jobs)
        if self.setup.shadow:
            self._grouper.update_suspended_jobs(jobs)

    def _could_fit(self, pod: Pod, size: int, team: str) -> bool:
        try:
            one_pod = self._specs.build("", [pod])
        except ValueError:  # its volumes or claims are not ready, so any node may come to suit it
            one_pod = unplaced_spec("", [pod])
        nodes = self._nodes.reports(self.setup.label_keys())
        return could_fit(size, one_pod, team, nodes, self._rules.hosts.report(), self._fleet)

    def _report(self, workload: Workload, earlier: JobReport | None) -> JobReport | None:
        workload.awaits_volumes = self._volume_binder.is_waiting(workload.unbound)
        report = report_of(workload, self._nodes, self._specs, self._rules, self._grouper.owners)
        if earlier and (not report or report.phase.ended) and self._grouper.expects_replacements(workload.name):
            return replace(earlier, phase=Phase.HELD, tasks=(), note=STOPPED, unfinished=False)
        return report

    def _is_ours(self, pod: Pod) -> bool:
        named: bool = pod.spec.get("schedulerName") == self._settings.scheduler_name
        return named or (self.setup.shadow and (pod.uses_devices or self._membership.has_a_role(pod)))

    def _managed(self, name: str) -> Workload:
        workload = self._workloads.get(name)
        if workload is None or not workload.managed:
            raise RefusedError(f"{self.setup.name} has no pods of {name} that name this scheduler")
        return workload

    def _job_for(self, submission: Submission, name: str = f"{NAME_PREFIX}dry-run") -> Object:
        return job_for(name, submission, self._settings)
