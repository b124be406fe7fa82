"""What the site's model says of a job by itself: its priority, and whether it could ever start."""

from dataclasses import replace
from functools import cache

from gpufleet.backends.slurm.client.cluster import SlurmCluster
from gpufleet.ledger.slurm.limits import SiteLimits
from gpufleet.ledger.slurm.priority import priority_by_rules
from gpufleet.ledger.slurm.rules import JobRules
from gpufleet.model.job import Job, Request


class JobStanding:
    """The limits on what runs at once are the scheduler's to count: it is given the site with the nodes."""

    def __init__(self, cluster: SlurmCluster) -> None:
        self._site = site = cluster.config.site
        sizes = (cluster.slurm_nodes[name].node.gpus for name in cluster.owned_nodes)
        self._limits = SiteLimits(site, max(sizes, default=0) or 1)
        self._tiers = sorted({each.tier for each in site.partitions})
        self._priority = cache(self._priority_of)
        self._ordinary = self._priority(self._limits.rules.of(Job("", 0.0, Request.simple(0))))

    def with_priority(self, job: Job) -> Job:
        """A job of the default partition and QOS keeps its priority, so that it compares with other clusters' jobs."""
        return replace(job, priority=job.priority + self._priority(self._limits.rules.of(job)) - self._ordinary)

    def refusal(self, job: Job) -> str:
        reason = self._limits.refusal(job)
        return str(reason) if reason else ""

    def _priority_of(self, rules: JobRules) -> int:
        settings = self._site.settings
        tier = sum(each < rules.partition.tier for each in self._tiers)
        one_tier = settings.weight_assoc + settings.weight_partition + settings.weight_qos + 1
        return tier * one_tier + round(priority_by_rules(self._site, rules))
