"""The factors of Slurm's multifactor priority that do not change while a job waits."""

from collections.abc import Iterable

from gpufleet.ledger.slurm.rules import JobRules, SiteRules
from gpufleet.ledger.slurm.tres import Tres
from gpufleet.model.job import Job, Request
from gpufleet.model.slurm import SlurmSettings, SlurmSite
from gpufleet.model.units import MINUTE

_ONE_TIER = 10**10  # more than any priority and any --nice together
_ORDINARY = Job("", 0.0, Request.simple(0))


def queue_priority(site_rules: SiteRules, job: Job) -> int:
    """What the job's partition tier and `priority_by_rules` add to its priority, for a policy that knows no site.

    It is 0 in the default partition and QOS, so that such a job compares with other clusters' jobs.
    """
    site = site_rules.site
    tiers = {each.tier for each in site.partitions}

    def priority(rules: JobRules) -> int:
        return _ONE_TIER * sum(tier < rules.partition.tier for tier in tiers) + round(priority_by_rules(site, rules))

    return priority(site_rules.of(job)) - priority(site_rules.of(_ORDINARY))


def priority_by_rules(site: SlurmSite, rules: JobRules) -> float:
    """The weighted factors of the job's association, partition and QOS. Its partition's tier counts before any."""
    settings = site.settings
    if not settings.multifactor:
        return 0.0

    def factor(name: str, value: int, everyone: Iterable[int]) -> float:
        return value / max(value, 1, *everyone) if value and is_normalised(settings, name) else value

    inherited = next((each.priority for each in rules.associations if each.priority is not None), 0)
    return (
        settings.weight_assoc * factor("ASSOC", inherited, (each.priority or 0 for each in site.associations))
        + settings.weight_partition
        * factor("PART", rules.partition.job_factor, (p.job_factor for p in site.partitions))
        + settings.weight_qos * factor("QOS", rules.qos.priority, (each.priority for each in site.qos))
    )


def priority_by_size(settings: SlurmSettings, job: Tres, time_limit: float, cluster: Tres, partition: Tres) -> float:
    """The weighted factors of the job's size in the cluster, and of its share of each TRES in its partition."""
    nodes, cpus = job["node"] / (cluster["node"] or 1), job["cpu"] / cluster["cpu"] if cluster["cpu"] else 0.0
    if "SMALL_RELATIVE_TO_TIME" in settings.priority_flags:
        size = max(nodes, cpus) / max(time_limit / MINUTE, 1.0)
    else:
        size = (nodes + cpus) / 2
    priority = settings.weight_job_size * (1.0 - min(size, 1.0) if settings.favor_small else min(size, 1.0))
    for name, weight in settings.weight_tres:
        whole = partition[name] if is_normalised(settings, "TRES") else 1.0
        priority += weight * job[name] / whole if whole else 0.0
    return priority


def is_normalised(settings: SlurmSettings, factor: str) -> bool:
    return {"NO_NORMAL_ALL", f"NO_NORMAL_{factor}"}.isdisjoint(settings.priority_flags)
