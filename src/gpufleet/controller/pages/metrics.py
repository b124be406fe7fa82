"""What a scrape needs of the controller. It has nothing for each job, so it is small in any fleet."""

from collections import Counter

from gpufleet.backends.base import Phase
from gpufleet.controller.pages.nodes import NodeTable
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.fleet import cap_view, cloud_views, event_counts
from gpufleet.controller.status.jobs import unworded_reason_of
from gpufleet.controller.status.teams import JobTotals
from gpufleet.model.units import GPU


class QueueTotals:
    """Of the jobs that gpufleet schedules. Making it needs the controller's lock."""

    def __init__(self, state: ControllerState) -> None:
        jobs = [record for record in state.records.values() if record.managed]
        phases = [record.phase for record in jobs]
        waiting = [record for record, phase in zip(jobs, phases, strict=True) if phase is Phase.WAITING]
        self.phases = {phase.value: phases.count(phase) for phase in Phase if not phase.ended}
        self.causes = Counter([unworded_reason_of(state, record)[0] for record in waiting])
        self.gpus_wanted = sum([record.job.request.gpus for record in waiting]) / GPU
        self.oldest_submission = min([record.job.submit_time for record in waiting], default=None)


class MetricsSnapshot:
    """Making it needs the controller's lock."""

    def __init__(self, state: ControllerState, totals: JobTotals, queue: QueueTotals, nodes: NodeTable) -> None:
        self.teams, self.queue = totals.teams, queue
        # The table may be older than an edit of the fleet file.
        self.nodes = {name: rows for name, rows in nodes.clusters.items() if name in state.workers}
        self.clouds, self.cap = cloud_views(state), cap_view(state)
        self.up = {name: not state.workers[name].error for name in self.nodes}
        self.up |= {cloud.name: not cloud.trouble for cloud in self.clouds}
        self.counts, self.pass_seconds = event_counts(state), state.pass_seconds
        self.histograms, self.disk_full = state.histograms, state.disk_full
        self.webhooks = state.webhooks.views()
