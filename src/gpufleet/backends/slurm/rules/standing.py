"""What the site's model says of a job by itself: its priority, and whether it could ever start."""

import math
from dataclasses import replace

from gpufleet.backends.slurm.client.cluster import SlurmCluster
from gpufleet.ledger.slurm.limits import SiteLimits
from gpufleet.ledger.slurm.priority import is_normalised, priority_by_rules, queue_priority
from gpufleet.ledger.slurm.rules import JobRules
from gpufleet.model.job import Job
from gpufleet.model.slurm import SlurmSettings


class JobStanding:
    """The limits on what runs at once are the scheduler's to count: it is given the site with the nodes."""

    def __init__(self, cluster: SlurmCluster) -> None:
        self._site = site = cluster.config.site
        sizes = (cluster.slurm_nodes[name].node.gpus for name in cluster.owned_nodes)
        self._limits = SiteLimits(site, max(sizes, default=0) or 1)
        self._most_from_other_factors = _most_from_other_factors(site.settings)
        self._priorities: dict[JobRules, tuple[int, int]] = {}  # `queue_priority` and `priority_by_rules`

    def with_priority(self, job: Job, in_slurm: int = 0) -> Job:
        """`job.priority` is minus its --nice. `in_slurm` is the priority that Slurm shows, or 0 if it is held."""
        if (rules := self._limits.rules.of(job)) not in self._priorities:
            by_rules = round(priority_by_rules(self._site, rules))
            self._priorities[rules] = queue_priority(self._limits.rules, job), by_rules
        in_queue, by_rules = self._priorities[rules]
        own = in_slurm - by_rules if self._is_set_by_hand(in_slurm, by_rules + job.priority) else job.priority
        return replace(job, priority=in_queue + own)

    def refusal(self, job: Job) -> str:
        reason = self._limits.refusal(job)
        return str(reason) if reason else ""

    def _is_set_by_hand(self, in_slurm: int, expected: int) -> bool:
        """Slurm does not say so. It shows only as a priority that the weights could not have given."""
        settings = self._site.settings
        slack = settings.weight_partition + 1  # Slurm may have weighed another of its partitions, and rounds down
        most = max(expected + self._most_from_other_factors, 0) + slack
        return bool(in_slurm) and settings.multifactor and not expected - slack <= in_slurm <= most


def _most_from_other_factors(settings: SlurmSettings) -> float:
    """Those that `priority_by_rules` leaves out."""
    tres = sum(weight for _, weight in settings.weight_tres)
    if tres and not is_normalised(settings, "TRES"):
        return math.inf
    return settings.weight_age + settings.weight_fairshare + settings.weight_job_size + tres
