"""What Slurm 22.05 does not have. `make test-slurm` runs this against the later releases."""

import pytest

from support.live_site import SCHEDULERS, Site
from support.slurm import ALICE, until

pytestmark = pytest.mark.live

BLOCKS = "BlockName=left Nodes=gpu[1-2]\nBlockName=right Nodes=gpu[3-4]\nBlockSizes=2,4\n"


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_job_is_placed_within_a_block_and_a_larger_one_runs_too(scheduler):
    with Site(lua=scheduler == "gpufleet", nodes=4, topology=BLOCKS) as site, site.serving():
        site.starts_in_time(site.sbatch("--gpus=4", "--nodelist=gpu2", user=ALICE))
        site.starts_in_time(site.sbatch("--gpus=2", "--nodelist=gpu3", user=ALICE))
        site.starts_in_time(pair := site.sbatch("--nodes=2", "--gpus-per-node=4", user=ALICE))
        assert site.field(pair, "NodeList") in ("gpu[1-2]", "gpu[3-4]")
        assert ("ranks=" in site.field(pair, "admin_comment")) == site.lua
        site.run("scancel", pair)
        until(lambda: site.field(pair, "State") == "CANCELLED", "it to leave")
        site.starts_in_time(site.sbatch("--nodes=4", "--gpus-per-node=1", user=ALICE))
