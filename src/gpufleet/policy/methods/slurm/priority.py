"""Slurm's multifactor priority, which is worked out when a job arrives and then every PriorityCalcPeriod."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gpufleet.ledger.nodes import NodeState
from gpufleet.ledger.slurm.limits import SiteLimits
from gpufleet.ledger.slurm.priority import priority_by_rules, priority_by_size
from gpufleet.ledger.slurm.rules import JobRules
from gpufleet.ledger.slurm.tres import Tres, tres_of_nodes
from gpufleet.model.job import Job
from gpufleet.policy.methods.slurm.fair_tree import FairTree, Key
from gpufleet.policy.methods.slurm.site import SiteFinder
from gpufleet.policy.methods.slurm.usage import DecayedUsage
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import SchedulerView

_PRIORITIES = 2**32
_TIERS = 2**16


@dataclass
class Multifactor(Order):
    """By partition tier, and then by the site's weighted sum of age, Fair Tree, size, QOS and the other factors."""

    saved_as = "slurm-usage"

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._site_of = SiteFinder(state)
        self._sites: dict[str, _SitePriorities] = {}  # by cluster
        self._running: dict[Entry, tuple[DecayedUsage, Key, float]] = {}
        self.on_fleet_changed(())

    def rank(self, entry: Entry) -> float:
        tier = min(self._site_of(entry.job).rules.of(entry.job).partition.tier, _TIERS - 1)
        return float((_TIERS - tier) * _PRIORITIES - self.priority(entry))

    def priority(self, entry: Entry) -> int:
        site = self._priorities_of(entry.job)
        return site.priority(entry.job, entry.since) if site else 1

    def review_at(self, entry: Entry) -> float:
        site = None if entry.attempt else self._priorities_of(entry.job)
        return site.next_calculation if site and site.changes_with_time else math.inf

    def before_events(self) -> None:
        for site in self._sites.values():
            if self.state.now >= site.next_calculation:
                site.calculate(self.state.now)

    def on_start(self, entry: Entry) -> None:
        if entry.allocation.tasks and (site := self._priorities_of(entry.job)):
            rules = site.limits.rules.of(entry.job)
            key, rate = site.add_user(rules), site.limits.tres(entry.job)["billing"] * rules.qos.usage_factor
            site.usage.start(key, rate, self.state.now)
            self._running[entry] = site.usage, key, rate

    def on_leave(self, entry: Entry) -> None:
        if running := self._running.pop(entry, None):
            usage, key, rate = running
            usage.stop(key, rate, self.state.now)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        ledger, old = self.state.ledger, self._sites
        self._sites = {}
        for name, limits in ledger.sites.by_cluster.items():
            if limits.site.settings.multifactor and (cluster := ledger.clusters.get(name)):
                usage = old[name].usage if name in old else DecayedUsage(0.0)
                self._sites[name] = _SitePriorities(limits, cluster.members(cluster.all), usage, self.state.now)
        self._by_limits = {site.limits: site for site in self._sites.values()}

    def save(self) -> Any:
        now = self.state.now
        return {name: [[*key, used] for key, used in site.usage.at(now).items()] for name, site in self._sites.items()}

    def restore(self, saved: Any) -> None:
        for name, site in self._sites.items():
            for account, user, partition, used in saved.get(name, ()):
                site.usage.set((account, user, partition), used, self.state.now)
            site.calculate(self.state.now)

    def _priorities_of(self, job: Job) -> "_SitePriorities | None":
        return self._by_limits.get(self._site_of(job))


class _SitePriorities:
    def __init__(self, limits: SiteLimits, nodes: Iterable[NodeState], usage: DecayedUsage, now: float) -> None:
        self.limits, self.usage = limits, usage
        self._settings = settings = limits.site.settings
        self.changes_with_time = bool(settings.weight_age or settings.weight_fairshare)
        usage.half_life = settings.half_life
        self._nodes = [node.spec for node in nodes]
        self._cluster = tres_of_nodes(self._nodes)
        self._of_rules: dict[JobRules, tuple[float, Tres]] = {}
        self._partitions: dict[str, Tres] = {}
        self._tree = FairTree()
        for each in limits.site.associations:
            if each.user:
                self._tree.add(list(limits.rules.chain(each.user, each.account, each.partition)))
        self.calculate(now)

    def calculate(self, now: float) -> None:
        """Take the usage as of the last whole period. It is ranked only once a job asks."""
        period = self._settings.calc_period
        self._calculated_at = now // period * period
        self.next_calculation = self._calculated_at + period
        self._used = self.usage.at(self._calculated_at) if self._settings.weight_fairshare else {}
        self._factors: dict[Key, float] = {}

    def add_user(self, rules: JobRules) -> Key:
        if self._tree.add(rules.associations):
            self._factors = {}
        return rules.associations[0].key

    def priority(self, job: Job, since: float) -> int:
        settings, limits, rules = self._settings, self.limits, self.limits.rules.of(job)
        priority, partition = self._of_rules.get(rules) or self._remember(rules)
        if (age := self._calculated_at - since) > 0:
            priority += settings.weight_age * (age / settings.max_age if age < settings.max_age else 1.0)
        if settings.weight_fairshare:
            self._factors = self._factors or self._tree.factors(self._used)
            priority += settings.weight_fairshare * self._factors[rules.associations[0].key]
        if settings.weight_job_size or settings.weight_tres:
            priority += priority_by_size(settings, limits.tres(job), limits.time_limit(job), self._cluster, partition)
        return min(max(int(priority), 1), _PRIORITIES - 1)

    def _remember(self, rules: JobRules) -> tuple[float, Tres]:
        self.add_user(rules)
        name, label = rules.partition.name, rules.partition.label
        if name not in self._partitions:
            self._partitions[name] = tres_of_nodes(node for node in self._nodes if label in node.labels or not name)
        self._of_rules[rules] = priority_by_rules(self.limits.site, rules), self._partitions[name]
        return self._of_rules[rules]
