"""The fleet's state in Prometheus's text format. No label is a job or a user, so the series stay few."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpufleet.backends.base import Phase
from gpufleet.controller.views import FleetStatus, NodeView
from gpufleet.scheduler.placement.gang_room import FreeNodes, gang_sizes, gangs_that_fit

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
_MOST_TEAMS = 200  # users choose their teams' names
_OF_NODES: dict[str, tuple[str, Callable[[NodeView], float]]] = {
    "nodes": ("Owned nodes.", lambda node: 1),
    "nodes_closed": ("Nodes that take no new jobs.", lambda node: bool(node.closed)),
    "gpus": ("Owned GPUs.", lambda node: len(node.used)),
    "gpus_held": ("GPUs that jobs hold.", lambda node: sum(min(1.0, used) for used in node.used)),
    "gpus_stranded": ("Idle GPUs on partly used nodes.", lambda node: node.used.count(0) * any(node.used)),
}


def exposition(status: FleetStatus, answers: Mapping[int, int]) -> bytes:
    return generate_latest(_Collector(status, answers))


@dataclass
class _Collector:
    status: FleetStatus
    answers: Mapping[int, int]

    def collect(self) -> Iterator[Metric]:
        yield from _clusters(self.status)
        yield from _queue(self.status)
        yield from _money(self.status)
        counts = dict(self.status.counts)
        yield CounterMetricFamily("gpufleet_passes", "Scheduling passes.", counts.pop("passes", 0))
        yield CounterMetricFamily("gpufleet_pass_seconds", "Time spent in passes.", self.status.pass_seconds)
        yield _family("events", "Starts, stops and ends of jobs.", "kind", counts, CounterMetricFamily)
        statuses = {str(code): count for code, count in self.answers.items()}
        yield _family("http_answers", "Answers of the API.", "status", statuses, CounterMetricFamily)
        refused = bool(self.status.reload_error)
        yield GaugeMetricFamily("gpufleet_reload_failed", "Whether the fleet file was refused.", refused)
        yield from ProcessCollector(registry=None).collect()


def _family(
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"gpufleet_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _clusters(status: FleetStatus) -> Iterator[Metric]:
    up = {cluster.name: not cluster.trouble for cluster in status.clusters}
    up |= {cloud.name: not cloud.trouble for cloud in status.clouds}
    yield _family("cluster_up", "Whether the cluster or cloud answers.", "cluster", up)
    for name, (meaning, of_node) in _OF_NODES.items():
        sums = {cluster.name: sum(map(of_node, cluster.nodes)) for cluster in status.clusters}
        yield _family(name, meaning, "cluster", sums)
    yield _gangs(status)


def _gangs(status: FleetStatus) -> Metric:
    meaning = "Gangs of this many GPUs that the idle GPUs could take at once."
    family = GaugeMetricFamily("gpufleet_gangs_that_fit", meaning, labels=["cluster", "gpus"])
    for cluster in status.clusters:
        usable = (node for node in cluster.nodes if not node.closed and not cluster.trouble)
        kinds = Counter((len(node.used), node.used.count(0)) for node in usable)
        free = tuple(FreeNodes(*kind, nodes) for kind, nodes in kinds.items())
        for gpus in gang_sizes(sum(len(node.used) for node in cluster.nodes)):
            family.add_metric([cluster.name, str(gpus)], gangs_that_fit(free, gpus))
    return family


def _queue(status: FleetStatus) -> Iterator[Metric]:
    jobs = [job for job in status.jobs if job.managed]
    waiting = [job for job in jobs if job.phase is Phase.WAITING]
    phases = {phase.value: sum(job.phase is phase for job in jobs) for phase in Phase if not phase.ended}
    yield _family("jobs", "Jobs that have not ended.", "phase", phases)
    yield _family("jobs_waiting", "Waiting jobs.", "cause", Counter(job.cause for job in waiting))
    yield GaugeMetricFamily("gpufleet_gpus_wanted", "GPUs that waiting jobs ask for.", sum(job.gpus for job in waiting))
    longest = max((status.time - job.submit_time for job in waiting), default=0.0)
    yield GaugeMetricFamily("gpufleet_oldest_waiting_seconds", "The age of the oldest waiting job.", longest)
    teams = sorted(status.teams, key=lambda team: (team.quota, team.gpus), reverse=True)[:_MOST_TEAMS]
    yield _family("team_gpus_held", "GPUs that the team holds.", "team", {team.name: team.gpus for team in teams})
    yield _family("team_quota", "GPUs that the team is guaranteed.", "team", {team.name: team.quota for team in teams})


def _money(status: FleetStatus) -> Iterator[Metric]:
    yield _family("cloud_gpus", "GPUs rented now.", "cloud", {cloud.name: cloud.gpus for cloud in status.clouds})
    yield _family("cloud_spent", "Money spent, ever.", "cloud", {cloud.name: cloud.spent for cloud in status.clouds})
    if cap := status.cap:
        yield GaugeMetricFamily("gpufleet_cap", "The spending cap of one period.", cap.amount)
        yield GaugeMetricFamily("gpufleet_cap_charged", "Money spent and committed in this period.", cap.charged)
