"""The clusters that have Slurm's rules, and whose rules each job is under."""

from collections.abc import Mapping

from gpufleet.ledger.nodes import ClusterState
from gpufleet.ledger.slurm.limits import SiteLimits
from gpufleet.model.job import Job
from gpufleet.model.slurm import SlurmSite


class SlurmSites:
    def __init__(self, clusters: Mapping[str, ClusterState]) -> None:
        self._clusters = clusters
        self.by_cluster: dict[str, SiteLimits] = {}  # replaced by each change, so that others can tell

    def set_rules(self, cluster: str, site: SlurmSite | None) -> None:
        """Running jobs go on, even above a new limit."""
        old = self.by_cluster.get(cluster)
        self.by_cluster = {name: each for name, each in self.by_cluster.items() if name != cluster}
        if site:
            sizes = self._clusters[cluster].by_size if cluster in self._clusters else []
            new = self.by_cluster[cluster] = SiteLimits(site, sizes[0][0]) if sizes else SiteLimits(site)
            for charge in old.charges.values() if old else ():
                new.charge(*charge)

    def rules_of(self, cluster: str) -> SlurmSite | None:
        return limits.site if (limits := self.by_cluster.get(cluster)) else None

    def of(self, job: Job) -> SiteLimits | None:
        """Those of its home, or of the only cluster that it may use, or of the first that has its partition."""
        if job.cluster in self._clusters:
            return self.by_cluster.get(job.cluster)
        if len(usable := job.request.clusters or self._clusters) == 1:
            return self.by_cluster.get(next(iter(usable)))
        return next((each for each in self.by_cluster.values() if each.rules.named_partition(job.partition)), None)
