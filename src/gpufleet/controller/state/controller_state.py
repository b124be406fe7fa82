"""What the parts of the control loop share."""

from collections.abc import Mapping
from dataclasses import replace

from gpufleet.controller.clusters.tables import TableLoader
from gpufleet.controller.clusters.worker import BackendWorker
from gpufleet.controller.records import JobRecord
from gpufleet.controller.settings import Settings
from gpufleet.controller.state.closed_nodes import AwaitedNodes
from gpufleet.controller.state.constraints import PlacementConstraints
from gpufleet.controller.state.event_buffer import EventBuffer
from gpufleet.controller.state.histograms import Histograms
from gpufleet.controller.state.job_index import JobIndex
from gpufleet.controller.state.known_subnet import KnownSubnet
from gpufleet.controller.state.node_index import NodeIndex
from gpufleet.controller.state.outbox import Outbox
from gpufleet.controller.state.speeds import JobSpeeds
from gpufleet.controller.state.work_queue import WorkQueue
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.storage.recovery import RENTING_HELD
from gpufleet.controller.webhooks.notifier import Notifier
from gpufleet.model.cloud import START_TIMEOUT
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, NodeName
from gpufleet.model.units import GPU
from gpufleet.policy import registry
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.starts.expected import ExpectedStarts
from gpufleet.scheduler.view import SchedulerOptions


class ControllerState:
    """The scheduler is built once, with no nodes. The whole fleet reaches it as events."""

    def __init__(self, settings: Settings, store: JobStore, workers: Mapping[str, BackendWorker]) -> None:
        self.settings, self.store, self.workers = settings, store, workers
        self.now = self.pass_seconds = 0.0
        self.histograms = Histograms(settings.fleet.fleet.queues)
        self.disk_full = False  # the last commit failed, so memory is ahead of the disk
        clouds = {cloud.name: cloud for cloud in settings.fleet.fleet.clouds}
        self.records = {record.id: record for record in store.records(clouds)}  # in order of arrival
        self.job_index = JobIndex()
        self.drained: set[NodeName] = {(cluster, node) for cluster, node in store.get("drained", [])}
        # Expected starts need estimates under any policy.
        options = SchedulerOptions("any", settings.restart_cost, settings.seed, settings.delay_budget, learns=True)
        self.scheduler = Scheduler(
            Fleet(()), registry.build(settings.recipe), options, settings.profiles, settings.speeds
        )
        self.ledger, self.entries = self.scheduler.state.ledger, self.scheduler.state.entries
        self.speeds = settings.speeds and JobSpeeds(settings.speeds, store, self.ledger)
        self.nodes = NodeIndex(self.ledger)
        self.starts = ExpectedStarts(self.scheduler.state)
        self.closed_nodes = AwaitedNodes(self.scheduler.state, self.nodes, store.counts)
        self.constraints = PlacementConstraints(settings.fleet, self.nodes)
        self.subnets: dict[str, KnownSubnet] = {}  # of the InfiniBand clusters
        self.table_loaders: dict[str, TableLoader] = {}  # of those whose switches the service programs
        self.webhooks = Notifier(store, settings.fleet.webhooks, settings.shadow)
        self.queue = WorkQueue()
        self.outbox = Outbox(self.queue)
        self.events = EventBuffer(self.scheduler, self.nodes, self.queue)

    @property
    def currency(self) -> str:
        return self.settings.fleet.fleet.currency

    @property
    def renting_held(self) -> bool:
        """After a restore, what has been spent of the cap is not known."""
        return self.settings.fleet.fleet.spending_cap is not None and bool(self.store.get(RENTING_HELD, False))

    def constrained(self, record: JobRecord) -> Job:
        """The job as the scheduler should have it."""
        job = self.constraints.apply(record, self.now, may_rent=not self.renting_held)
        if self.ledger.budgets:
            timeouts = [worker.backend.start_timeout for name, worker in self.workers.items() if name in record.specs]
            job = replace(job, start_timeout=min(max(timeouts, default=0.0), START_TIMEOUT))
        if record.needs_idle_gpu:
            job = replace(job, request=job.request.map_groups(lambda group: group._replace(gpus=GPU)))
        return self.speeds.given_to(job, record) if self.speeds else job

    def records_in(self, cluster: str) -> list[JobRecord]:
        return [record for record in self.records.values() if record.cluster == cluster]

    def is_current(self, record: JobRecord) -> bool:
        """False once the job has ended."""
        return self.records.get(record.id) is record
