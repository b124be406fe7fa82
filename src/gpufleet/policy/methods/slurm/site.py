"""Which rules the stages of Slurm follow for a job."""

from gpufleet.ledger.slurm.limits import SiteLimits
from gpufleet.model.job import Job
from gpufleet.model.slurm import SlurmSite
from gpufleet.scheduler.view import SchedulerView


class SiteFinder:
    """A job that is under no site's rules is scheduled with Slurm's defaults."""

    def __init__(self, state: SchedulerView) -> None:
        self._sites, self._defaults = state.ledger.sites, SiteLimits(SlurmSite())

    def __call__(self, job: Job) -> SiteLimits:
        return self._sites.of(job) or self._defaults
