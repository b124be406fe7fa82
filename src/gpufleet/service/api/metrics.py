"""The fleet's state in Prometheus's text format. No label is a job or a user, so the series stay few."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpufleet.controller.pages.metrics import MetricsSnapshot, QueueTotals
from gpufleet.controller.pages.nodes import NodeRow
from gpufleet.controller.state.histograms import MOST_TEAMS
from gpufleet.controller.storage.disk import has_room
from gpufleet.controller.views import TeamView, WebhookView
from gpufleet.model.units import GPU
from gpufleet.scheduler.placement.gang_room import FreeNodes, gang_sizes, gangs_that_fit

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
_OF_NODES: dict[str, tuple[str, Callable[[NodeRow], float]]] = {
    "nodes": ("Owned nodes.", lambda row: 1),
    "nodes_closed": ("Nodes that take no new jobs.", lambda row: row.closed),
    "gpus": ("Owned GPUs.", lambda row: len(row.jobs)),
    "gpus_held": ("GPUs that jobs hold.", lambda row: row.held / GPU),
    "gpus_stranded": ("Idle GPUs on partly used nodes.", lambda row: row.jobs.count("") if row.held else 0),
}


@dataclass(frozen=True)
class Scrape:
    """`answers` counts the API's answers by status, and `folder` is the state folder."""

    fleet: MetricsSnapshot
    answers: Mapping[int, int]
    reload_failed: bool
    folder: Path

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from _clusters(self.fleet)
        yield from _queue(self.fleet.queue)
        yield from _teams(self.fleet.teams)
        yield from _money(self.fleet)
        yield from _webhooks(self.fleet.webhooks)
        yield from self.fleet.histograms.collect()
        yield from self._service()
        yield from ProcessCollector(registry=None).collect()

    def _service(self) -> Iterator[Metric]:
        # What alerts count is there from the start, or Prometheus would miss the first of them.
        events, answers = {"failed-start": 0, **self.fleet.counts}, {500: 0, **self.answers}
        yield CounterMetricFamily("gpufleet_passes", "Scheduling passes.", events.pop("passes", 0))
        yield CounterMetricFamily("gpufleet_pass_seconds", "Time spent in passes.", self.fleet.pass_seconds)
        yield _family("events", "Starts, stops and ends of jobs.", "kind", events, CounterMetricFamily)
        statuses = {str(code): count for code, count in answers.items()}
        yield _family("http_answers", "Answers of the API.", "status", statuses, CounterMetricFamily)
        yield GaugeMetricFamily("gpufleet_reload_failed", "Whether the fleet file was refused.", self.reload_failed)
        disk, full = shutil.disk_usage(self.folder), self.fleet.disk_full or not has_room(self.folder)
        yield GaugeMetricFamily("gpufleet_disk_free_bytes", "Free space for the state folder.", disk.free)
        yield GaugeMetricFamily("gpufleet_disk_size_bytes", "The size of its file system.", disk.total)
        yield GaugeMetricFamily("gpufleet_disk_full", "Whether it is too full to accept jobs.", full)


def _family(
    name: str,
    meaning: str,
    labels: str,
    values: Mapping[str, float] | Mapping[tuple[str, str], float],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    """`labels` has one name, or two with a space between them."""
    family = kind(f"gpufleet_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family


def _clusters(fleet: MetricsSnapshot) -> Iterator[Metric]:
    yield _family("cluster_up", "Whether the cluster or cloud answers.", "cluster", fleet.up)
    for name, (meaning, of_node) in _OF_NODES.items():
        sums = {cluster: sum(map(of_node, rows)) for cluster, rows in fleet.nodes.items()}
        yield _family(name, meaning, "cluster", sums)
    gangs: dict[tuple[str, str], int] = {}
    for cluster, rows in fleet.nodes.items():
        kinds = Counter((len(row.jobs), row.jobs.count("")) for row in rows if fleet.up[cluster] and not row.closed)
        free = tuple(FreeNodes(*kind, nodes) for kind, nodes in kinds.items())
        for gpus in gang_sizes(sum(len(row.jobs) for row in rows)):
            gangs[cluster, str(gpus)] = gangs_that_fit(free, gpus)
    meaning = "Gangs of this many GPUs that the idle GPUs could take at once."
    yield _family("gangs_that_fit", meaning, "cluster gpus", gangs)


def _queue(queue: QueueTotals) -> Iterator[Metric]:
    yield _family("jobs", "Jobs that have not ended.", "phase", queue.phases)
    yield _family("jobs_waiting", "Waiting jobs.", "cause", queue.causes)
    yield GaugeMetricFamily("gpufleet_gpus_wanted", "GPUs that waiting jobs ask for.", queue.gpus_wanted)
    oldest = _age(queue.oldest_submission)
    yield GaugeMetricFamily("gpufleet_oldest_waiting_seconds", "The age of the oldest waiting job.", oldest)


def _teams(everyone: Sequence[TeamView]) -> Iterator[Metric]:
    teams = sorted(everyone, key=lambda team: (team.quota, team.gpus), reverse=True)[:MOST_TEAMS]
    yield _family("team_gpus_held", "GPUs that the team holds.", "team", {team.name: team.gpus for team in teams})
    wanted = {team.name: team.waiting_gpus for team in teams}
    yield _family("team_gpus_wanted", "GPUs that its jobs wait for.", "team", wanted)
    yield _family("team_quota", "GPUs that the team is guaranteed.", "team", {team.name: team.quota for team in teams})
    # Only the fleet file gives budgets, so none is left out.
    budgets = {(team.name, budget.unit): budget for team in everyone for budget in team.budgets}
    amounts, used = ({key: getattr(each, field) for key, each in budgets.items()} for field in ("amount", "used"))
    charged = {key: each.used + each.committed for key, each in budgets.items()}
    yield _family("team_budget", "The team's budget for one period.", "team unit", amounts)
    yield _family("team_budget_used", "What it has used in this period.", "team unit", used)
    yield _family("team_budget_charged", "What it has used and committed in this period.", "team unit", charged)


def _money(fleet: MetricsSnapshot) -> Iterator[Metric]:
    yield _family("cloud_gpus", "GPUs rented now.", "cloud", {cloud.name: cloud.gpus for cloud in fleet.clouds})
    yield _family("cloud_spent", "Money spent, ever.", "cloud", {cloud.name: cloud.spent for cloud in fleet.clouds})
    if cap := fleet.cap:
        yield GaugeMetricFamily("gpufleet_cap", "The spending cap of one period.", cap.amount)
        yield GaugeMetricFamily("gpufleet_cap_charged", "Money spent and committed in this period.", cap.charged)


def _webhooks(webhooks: Sequence[WebhookView]) -> Iterator[Metric]:
    results = ("delivered", "failed", "dropped")
    sent = {(each.name, result): getattr(each, result) for each in webhooks for result in results}
    yield _family("webhook_messages", "Messages, and failed attempts.", "webhook result", sent, CounterMetricFamily)
    yield _family("webhook_backlog", "Messages that wait.", "webhook", {each.name: each.waiting for each in webhooks})
    ages = {each.name: _age(each.oldest) for each in webhooks}
    yield _family("webhook_oldest_seconds", "The age of the oldest of them.", "webhook", ages)


def _age(since: float | None) -> float:
    return 0.0 if since is None else max(time.time() - since, 0.0)
