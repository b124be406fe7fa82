"""What runs under each of a site's limits, and whether one more job may."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpufleet.ledger.slurm.rules import AppliedLimit, JobRules, Scope, SiteRules
from gpufleet.ledger.slurm.tres import Tres, tres_of
from gpufleet.model.job import Job, Request
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.slurm import LimitKind, SlurmSite
from gpufleet.model.units import MINUTE

_MOST_REMEMBERED = 100_000  # requests
_ROUNDING = 1e-6  # shares of GPUs do not add up exactly


class Charge(NamedTuple):
    job: Job
    nodes: Collection[Hashable]
    since: float


@dataclass(slots=True)
class _Usage:
    tres: Tres = field(default_factory=lambda: Tres(float))
    nodes: Counter[Hashable] = field(default_factory=Counter)
    ends: dict[str, tuple[Tres, float]] = field(default_factory=dict)  # each job's amounts, and the end of its time


class SiteLimits:
    """`node_gpus` is the size of the site's largest node, for jobs that give no node count."""

    def __init__(self, site: SlurmSite, node_gpus: int = 8) -> None:
        self.site, self.rules, self.node_gpus = site, SiteRules(site), node_gpus
        self.charges: dict[str, Charge] = {}
        self._usage: defaultdict[Scope, _Usage] = defaultdict(_Usage)
        self._tasks: Counter[str] = Counter()  # of each array
        self._tres: dict[tuple[Request, str], Tres] = {}

    def tres(self, job: Job) -> Tres:
        partition = self.rules.of(job).partition
        if (key := (job.request, partition.name)) not in self._tres:
            if len(self._tres) > _MOST_REMEMBERED:
                self._tres.clear()
            largest_only = "MAX_TRES" in self.site.settings.priority_flags
            self._tres[key] = tres_of(job.request, self.node_gpus, partition.billing_weights, largest_only)
        return self._tres[key]

    def time_limit(self, job: Job) -> float:
        """Its own, or the one that Slurm would give it."""
        return self.rules.of(job).time_limit if job.time_limit is None else job.time_limit

    def refusal(self, job: Job) -> Reason | None:
        """Why the job could not start even with nothing else running."""
        rules = self.rules.of(job)
        if rules.forbidden:
            return Reason(Cause.NOT_PERMITTED, other=rules.forbidden)
        for name, asked, bound, is_least in self._partition_bounds(job, rules):
            if asked < bound if is_least else asked > bound:
                return Reason(Cause.OVER_SITE_LIMIT, asked, bound, f"{name} of partition {rules.partition.name}")
        for each in rules.limits:
            asked, bound = self._asked(job, each), each.limit.amount
            if asked < bound if each.limit.kind is LimitKind.MIN_TRES else asked > bound:
                return Reason(Cause.OVER_SITE_LIMIT, asked, bound, _name(each))
        return None

    def over_limit(self, job: Job, now: float) -> Reason | None:
        """The first limit that starting the job now would pass. Its nodes count as new ones to every limit."""
        if 0 < job.array_limit <= self._tasks[job.array]:
            return Reason(Cause.ARRAY_LIMIT, 1, job.array_limit, job.array)
        for each in self.rules.of(job).limits:
            asked = self._asked(job, each) if each.scope else 0.0
            if asked and self._used(each, now) + asked > each.limit.amount + _ROUNDING:
                cause = Cause.QOS_LIMIT if each.of_qos else Cause.ASSOCIATION_LIMIT
                return Reason(cause, asked, each.limit.amount, _name(each))
        return None

    def eases_with_time(self, job: Job) -> bool:
        """Whether a limit on the job can lift although no other job ends."""
        return any(each.limit.kind is LimitKind.GRP_TRES_RUN_MINS for each in self.rules.of(job).limits)

    def kind_of(self, job: Job) -> Hashable:
        """Equal for jobs of which `over_limit` always says the same."""
        limits = self.rules.of(job).limits
        return job.array_limit and job.array, *[(each, self._asked(job, each)) for each in limits if each.scope]

    def charge(self, job: Job, nodes: Collection[Hashable], since: float) -> None:
        """Count a job that has held these nodes since then, in place of whatever it was counted with."""
        self.release(job.id)
        self.charges[job.id] = Charge(job, nodes, since)
        if job.array_limit:
            self._tasks[job.array] += 1
        tres, end = self.tres(job), since + self.time_limit(job)
        for scope in self.rules.of(job).scopes:
            usage = self._usage[scope]
            usage.ends[job.id] = tres.copy(), end
            usage.nodes.update(nodes)
            for name, amount in tres.items():
                usage.tres[name] += amount

    def release(self, job: str) -> bool:
        """Whether the job was counted."""
        if not (charge := self.charges.pop(job, None)):
            return False
        if charge.job.array_limit:
            self._tasks -= Counter([charge.job.array])
        for scope in self.rules.of(charge.job).scopes:
            usage = self._usage[scope]
            usage.nodes -= Counter(charge.nodes)
            for name, amount in usage.ends.pop(job)[0].items():
                usage.tres[name] -= amount
            if not usage.ends:
                del self._usage[scope]
        return True

    def _partition_bounds(self, job: Job, rules: JobRules) -> Iterator[tuple[str, float, float, bool]]:
        """No QOS or association can lift these, but by a flag."""
        partition, flags, nodes = rules.partition, rules.qos.flags, self.tres(job)["node"]
        if partition.max_time is not None and job.time_limit is not None and "PartitionTimeLimit" not in flags:
            yield "MaxTime (minutes)", job.time_limit / MINUTE, partition.max_time / MINUTE, False
        if partition.max_nodes is not None and "PartitionMaxNodes" not in flags:
            yield "MaxNodes", nodes, partition.max_nodes, False
        if "PartitionMinNodes" not in flags:
            yield "MinNodes", nodes, partition.min_nodes, True

    def _asked(self, job: Job, applied: AppliedLimit) -> float:
        kind, counts, _ = applied.limit
        if kind is LimitKind.MAX_WALL:
            return self.time_limit(job) / MINUTE
        tres = self.tres(job)
        if kind is LimitKind.MAX_TRES_PER_NODE:
            return tres[counts] / tres["node"]
        if kind is LimitKind.MAX_TRES_MINS and job.time_limit is None:
            return 0.0  # Slurm shortens its time to suit
        if kind in (LimitKind.MAX_TRES_MINS, LimitKind.GRP_TRES_RUN_MINS):
            return tres[counts] * self.time_limit(job) / MINUTE
        return tres[counts]

    def _used(self, applied: AppliedLimit, now: float) -> float:
        kind, counts, _ = applied.limit
        if not (usage := self._usage.get(applied.scope)):
            return 0.0
        if kind is LimitKind.GRP_TRES_RUN_MINS:
            return sum(tres[counts] * max(end - now, 0.0) for tres, end in usage.ends.values()) / MINUTE
        return len(usage.nodes) if counts == "node" else usage.tres[counts]


def _name(applied: AppliedLimit) -> str:
    kind, counts, _ = applied.limit
    return f"{kind} ({'mem in MiB' if counts == 'mem' else counts}) of {applied.owner}"
