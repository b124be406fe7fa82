"""The first step of a pass: each event changes what is known, and decides nothing but that a job can never run."""

from collections.abc import Callable
from typing import Any

from gpufleet.ledger.nodes import ClusterState, NodeState
from gpufleet.model.allocation import NOTHING, Allocation
from gpufleet.model.decisions import Reject
from gpufleet.model.events import (
    Adopted,
    Cancelled,
    CloudChanged,
    FabricChanged,
    Finished,
    FleetChanged,
    GpuMemoryUsed,
    HostsChanged,
    LinkChanged,
    NodeAdded,
    NodeChanged,
    NodeRemoved,
    OverheadChanged,
    Progressed,
    Saved,
    SettingsChanged,
    SlurmRulesChanged,
    StopFailed,
    Stopped,
    Submitted,
    Updated,
)
from gpufleet.model.job import Job
from gpufleet.model.reason import Reason
from gpufleet.scheduler.classifier import JobClassifier
from gpufleet.scheduler.features.base import SchedulerParts
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.features.dependencies import Dependencies
from gpufleet.scheduler.features.rerouting import Rerouting
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.plugin_set import PluginSet
from gpufleet.scheduler.view import SchedulerView


class EventHandler:
    def __init__(
        self,
        state: SchedulerView,
        hooks: Hooks,
        parts: SchedulerParts,
        classifier: JobClassifier,
        plugins: PluginSet,
        network: NetworkStage,
    ) -> None:
        self._network = network
        self._state, self._ledger, self._hooks = state, state.ledger, hooks
        self._classifier, self._plugins = classifier, plugins
        self._jobs, self._queues, self._nominations = parts.jobs, parts.queues, parts.nominations
        self._parts, self._decisions = parts, parts.decisions
        self._dependencies: Dependencies | None = None
        self.by_type: dict[type, Callable[[Any], None]] = {
            Submitted: self._submitted,
            Adopted: self._adopted,
            Updated: self._updated,
            Saved: self._saved,
            Progressed: self._progressed,
            GpuMemoryUsed: self._gpu_memory_used,
            Finished: self._finished,
            Cancelled: self._cancelled,
            Stopped: self._stopped,
            StopFailed: self._stop_failed,
            NodeChanged: self._node_changed,
            LinkChanged: self._link_changed,
            OverheadChanged: self._overhead_changed,
            HostsChanged: self._hosts_changed,
            CloudChanged: self._cloud_changed,
            FleetChanged: self._fleet_changed,
        }

    def class_for(self, job: Job, allocation: Allocation = NOTHING) -> RequestClass | Reason:
        """The class of a job that holds this, or the reason why it can never run."""
        if allocation.tasks:
            return self._classifier.running_class(job, self._ledger.cluster_of(allocation))
        if self._hooks.check_arrival and not allocation.rental and (refusal := self._hooks.check_arrival(job)):
            return refusal
        found = self._classifier.class_for(job)
        if isinstance(found, RequestClass):
            return found
        bursting = self._state.find(Bursting)
        if allocation.rental or (bursting and bursting.offers.can_finish(job, found, self._state.restart_cost)):
            return self._classifier.cloud_class(job)
        return found

    # Jobs.

    def _submitted(self, event: Submitted) -> None:
        if not (event.job.depends_on and self._deferred(event.job)):
            self._submit(event.job)

    def _submit(self, given: Job) -> None:
        job = self._prepared(given) if self._hooks.before_arrival else given
        found = None if self._hooks.check_arrival else self._classifier.class_for(job)
        if isinstance(found, RequestClass) or isinstance(found := self.class_for(job), RequestClass):
            self._queues.join(self._jobs.admit(job, found))
        else:
            self._decisions.append(Reject(job.id, found))

    def _adopted(self, event: Adopted) -> None:
        has_run = event.attempts or event.allocation.tasks or event.allocation.rental
        if event.job.depends_on and not has_run and self._deferred(event.job):
            return
        job, allocation = self._prepared(event.job), event.allocation
        if isinstance(found := self.class_for(job, allocation), Reason):
            self._decisions.append(Reject(job.id, found))
            return
        if entry := self._state.entries.get(job.id):
            self._nominations.give_up_on(entry)
            self._ledger.budgets.close(job.id, None)  # or the same run would be charged twice
            self._jobs.readmit(entry, job, found)
        else:
            entry = self._jobs.admit(job, found)
        entry.since, entry.attempts, entry.progress = event.since, event.attempts, event.progress
        if event.deadline and self._ledger.budgets:
            self._ledger.budgets.deadlines[job.id] = event.deadline
        if allocation.rental:
            self._ledger.accounts.adopt(allocation.rental, self._state.now)
        elif allocation.tasks:
            self._ledger.book(allocation)
            if self._hooks.on_adopt:
                self._hooks.on_adopt(entry, allocation, event.share)
        else:
            self._queues.join(entry)
            return
        self._jobs.begin_attempt(entry, allocation, event.since)

    def _updated(self, event: Updated) -> None:
        if self._dependencies and event.job.id in self._dependencies:
            self._dependencies.update(event.job)
        else:
            self._reclassify(self._state.entries[event.job.id], self._prepared(event.job))

    def _saved(self, event: Saved) -> None:
        entry = self._state.entries[event.job]
        if entry.attempt and event.time > entry.attempt.saved_at:
            entry.attempt.saved_at = min(event.time, self._state.now)
            self._queues.retry(entry.request_class.queue)  # it may be worth stopping now

    def _progressed(self, event: Progressed) -> None:
        entry = self._state.entries[event.job]
        if self._hooks.on_progress and entry.attempt and event.time >= entry.attempt.start:
            self._hooks.on_progress(entry, event.time, event.steps)

    def _gpu_memory_used(self, event: GpuMemoryUsed) -> None:
        entry = self._state.entries[event.job]
        if self._hooks.on_gpu_memory and entry.attempt:
            self._hooks.on_gpu_memory(entry, event.memory)

    def _finished(self, event: Finished) -> None:
        self._jobs.end(self._state.entries[event.job], True)

    def _cancelled(self, event: Cancelled) -> None:
        if self._dependencies and event.job in self._dependencies:
            self._dependencies.cancel(event.job)
        else:
            self._jobs.end(self._state.entries[event.job], False)

    def _stopped(self, event: Stopped) -> None:
        entry = self._state.entries[event.job]
        self._jobs.stop(entry, event.lost)
        if not entry.shape.options:  # it ran where it could never be placed again
            self._reclassify(entry, entry.job)

    def _stop_failed(self, event: StopFailed) -> None:
        self._nominations.give_up_on(self._state.entries[event.job])

    def _deferred(self, job: Job) -> bool:
        """The first job that depends on another brings the plugin, so that no other workload pays for it."""
        if not self._dependencies:
            self._dependencies = Dependencies(self._parts, self._submit)
            self._plugins.add(self._dependencies)
        return job.id not in self._state.entries and self._dependencies.defer(job)

    def _prepared(self, job: Job) -> Job:
        return self._hooks.before_arrival(job) if self._hooks.before_arrival else job

    def _reclassify(self, entry: Entry, job: Job) -> None:
        found = self.class_for(job, entry.allocation)
        if isinstance(found, Reason):
            self._jobs.end(entry, False)
            self._decisions.append(Reject(job.id, found))
        elif found is not entry.request_class or job is not entry.job:
            self._jobs.update(entry, job, found)

    # The fleet.

    def _node_changed(self, event: NodeChanged) -> None:
        node = self._ledger.nodes[event.node]
        self._ledger.set_up(node, event.up)
        self._queues.retry(self._queues.of_cluster(node.cluster))
        if not event.up:
            self._nominations.cancel_on(node)

    def _link_changed(self, event: LinkChanged) -> None:
        cluster = self._ledger.clusters[event.cluster]
        if links := cluster.links:
            links.set_down(links.down - {event.part} if event.up else links.down | {event.part})
            self._rerouting().note_change(cluster, str(event.part))
            self._queues.retry(self._queues.of_cluster(cluster))

    def _rerouting(self) -> Rerouting:
        """The first change to a fabric brings the plugin."""
        if not (rerouting := self._state.find(Rerouting)):
            self._plugins.add(rerouting := Rerouting(self._parts, self._network))
        return rerouting

    def _overhead_changed(self, event: OverheadChanged) -> None:
        node = self._ledger.nodes[event.node]
        self._ledger.set_overhead(node, event.cpus, event.memory)
        self._queues.retry(self._queues.of_cluster(node.cluster))

    def _hosts_changed(self, event: HostsChanged) -> None:
        cluster = self._ledger.clusters[event.cluster]
        is_first = not cluster.occupancy.hosts
        cluster.occupancy.set_hosts(event.hosts)
        if is_first:
            cluster.occupancy.set_nodes(cluster.bits())
            self._plugins.install()
        self._queues.retry(self._queues.of_cluster(cluster))

    def _cloud_changed(self, event: CloudChanged) -> None:
        down = self._ledger.accounts.down
        (down.discard if event.up else down.add)(event.cloud)
        if event.up and (bursting := self._state.find(Bursting)):
            bursting.retry_refused()

    def _fleet_changed(self, event: FleetChanged) -> None:
        nodes, rewired = list[NodeState](), list[ClusterState]()
        for change in event.changes:
            match change:
                case NodeAdded():
                    nodes.append(self._ledger.add_node(change.cluster, change.node))
                case NodeRemoved():
                    nodes.append(self._ledger.remove_node((change.cluster, change.node)))
                    self._nominations.cancel_on(nodes[-1])
                case FabricChanged():
                    self._change_fabric(change)
                    rewired.append(self._ledger.clusters[change.cluster.name])
                case SettingsChanged():
                    self._change_settings(change)
                case SlurmRulesChanged():
                    self._ledger.sites.set_rules(change.cluster, change.rules)
        self._plugins.install()
        to_classify = self._classifier.follow_fleet(nodes, rewired)
        if self._hooks.on_fleet_changed:
            self._hooks.on_fleet_changed(nodes)
        for entry in to_classify:
            self._reclassify(entry, entry.job)
        self._queues.retry_all()

    def _change_fabric(self, change: FabricChanged) -> None:
        nominated = {entry: allocation for plan in self._state.plans for entry, allocation in plan.starts.items()}
        wired = [entry for entry, allocation in nominated.items() if allocation.wiring]
        running = [entry.allocation for entry in self._state.entries.values() if entry.allocation.wiring]
        cluster = self._ledger.clusters[change.cluster.name]
        before = cluster.links
        self._ledger.set_fabric(change.cluster, [*running, *nominated.values()])
        for entry in wired:
            if not nominated[entry].wiring:  # the links that were held for it are gone
                self._jobs.cancel_nomination(entry)
        if before and cluster.links and before.fabric.failed != cluster.links.fabric.failed:
            self._rerouting().note_change(cluster, "the fabric")

    def _change_settings(self, change: SettingsChanged) -> None:
        accounts = self._ledger.accounts
        self._ledger.quotas.set_queues(change.queues, change.gpu_weights)
        self._ledger.budgets.follow_teams(change.gpu_prices)
        accounts.clouds = change.clouds
        if change.spending_cap != accounts.cap:
            rentals = [each.allocation.rental for each in self._state.entries.values() if each.allocation.rental]
            accounts.reset(change.spending_cap, accounts.bills, rentals, self._state.now)
