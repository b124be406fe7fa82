"""A site with rules, as its users see it. Slurm and gpufleet have their default timings, and jobs use plain sbatch."""

import shlex
import time

import pytest

import gpufleet
from gpufleet.backends.slurm import hand_back
from gpufleet.formats.trace.importers.sacct import EXPORT

from support.build import write
from support.live_site import SCHEDULERS, Site
from support.serving import saved
from support.slurm import ALICE, BOB, until
from support.watching import held, reaches

pytestmark = pytest.mark.live

AFTEROK = 10  # seconds from the parent's end


@pytest.fixture(scope="module", params=SCHEDULERS)
def cluster(request):
    with Site(lua=request.param == "gpufleet") as site:
        yield site


@pytest.fixture
def site(cluster):
    with cluster.serving():
        yield cluster
    cluster.clear()


def books(site, gpus):
    """Our ledger comes to hold just what runs."""
    if site.lua:
        until(lambda: sum(held(gpufleet.Client()).values()) == gpus, f"{gpus} GPUs to be booked")


def fill(site):
    job = site.sbatch("--nodes=3", "--gpus-per-node=8", user=BOB)
    site.starts_in_time(job)
    return job


LIMITED = {  # two jobs of each may run
    "array": ("--array=1-200%2", 1),
    "qos": ("--qos=capped", 40),
    "association": ("--account=limited", 8),
    "licenses": ("--licenses=solver", 8),
}


def test_jobs_that_a_limit_keeps_waiting_leave_their_gpus_to_others(site):
    def running(name):
        return set(site.run("squeue", "--noheader", "--states=running", f"--name={name}", "--format=%i").split())

    for name, (option, count) in LIMITED.items():
        for _ in range(count):
            site.sbatch("--gpus=2", f"--job-name={name}", option, user=ALICE)
    until(lambda: all(len(running(name)) == 2 for name in LIMITED), "two jobs of each kind to start")
    before = {name: running(name) for name in LIMITED}
    site.run("scancel", *(min(jobs) for jobs in before.values()))
    site.starts_in_time(site.sbatch("--gpus=4", user=BOB))
    for name, jobs in before.items():
        (following,) = until(lambda name=name, jobs=jobs: running(name) - jobs, f"the next job under {name}")
        site.starts_in_time(following, site.time(min(jobs), "EndTime"))
    books(site, 20)


def test_a_user_who_may_have_one_node_can_fill_that_and_no_other(site):
    site.starts_in_time(first := site.sbatch("--gpus=4", "--qos=one-node", user=ALICE))
    over = site.sbatch("--gpus=8", "--qos=one-node", user=ALICE)
    site.starts_in_time(other := site.sbatch("--gpus=6", user=BOB))
    site.starts_in_time(beside := site.sbatch("--gpus=2", "--qos=one-node", user=ALICE))
    books(site, 12)
    assert site.field(beside, "NodeList") == site.field(first, "NodeList")
    assert (set(site.jobs("running")), site.jobs("pending")) == ({first, other, beside}, [over])


def test_only_a_job_that_ends_in_time_runs_on_nodes_that_will_be_reserved(site):
    reservation = "ReservationName=repair", "StartTime=now+1hour", "Duration=60", "Users=root", "Flags=MAINT"
    site.run("scontrol", "create", *reservation, "Nodes=gpu[1-2]")
    try:
        blocked = site.sbatch("--gpus=16", "--time=120", user=ALICE)
        site.starts_in_time(long := site.sbatch("--gpus=8", "--time=120", user=ALICE))
        site.starts_in_time(site.sbatch("--gpus=16", "--time=10", user=BOB))
        assert (site.field(long, "NodeList"), site.jobs("pending")) == ("gpu3", [blocked])
        if site.lua:
            client = gpufleet.Client()
            assert "reserved for repair" in reaches(client, f"hpc/{blocked}", "held")["reason"]
            assert site.failed_starts(blocked, long) == 0
            small = f"hpc/{site.sbatch('--gpus=1', '--time=120', user=ALICE)}"
            reaches(client, small, "waiting")
            until(lambda: "nodes that will be reserved for repair" in client.job(small)["reason"], "it to be named")
    finally:
        site.clear()
        site.run("scontrol", "delete", "ReservationName=repair")


def test_a_high_qos_goes_first_and_every_hold_stands(site):
    busy = fill(site)
    site.is_waiting(normal := site.sbatch("--gpus=24", user=ALICE))
    barred, paused, high = (site.sbatch("--gpus=24", "--qos=high", user=ALICE) for _ in range(3))
    site.is_waiting(high)
    site.run("scontrol", "hold", barred)
    site.run("scontrol", "hold", paused, user=ALICE)
    site.run("scancel", busy)
    site.starts_in_time(high, site.time(busy, "EndTime"))
    site.run("scancel", high)
    site.starts_in_time(normal, site.time(high, "EndTime"))
    assert [site.field(job, "Reason") for job in (barred, paused)] == ["JobHeldAdmin", "JobHeldUser"]
    site.run("scancel", normal)
    site.run("scontrol", "release", barred)
    site.starts_in_time(barred, time.time())

    sacct = "env", *shlex.split(EXPORT), "-j", normal  # its wait is on record, though its begin time was moved
    write("jobs.psv", until(lambda: "CANCELLED" in (text := site.run(*sacct)) and text, "sacct"))
    wait = site.time(normal, "StartTime") - site.time(normal, "SubmitTime")
    assert gpufleet.read_trace("jobs.psv").jobs["recorded_delay"].to_list() == [pytest.approx(wait, abs=1)]


def test_a_job_that_an_administrator_has_given_a_priority_goes_first(site):
    busy = fill(site)
    high, raised = site.sbatch("--gpus=24", "--qos=high", user=ALICE), site.sbatch("--gpus=24", user=BOB)
    site.run("scontrol", "update", f"JobId={raised}", "Priority=50000")
    site.is_waiting(raised)
    site.run("scancel", busy)
    site.starts_in_time(raised, site.time(busy, "EndTime"))
    assert site.jobs("pending") == [high]


def test_an_afterok_job_follows_its_parent_and_waits_only_from_then(site):
    parent = site.sbatch("--gpus=1", script="sleep 4", user=ALICE)
    child = site.sbatch("--gpus=1", f"--dependency=afterok:{parent}", user=ALICE)
    until(lambda: site.field(parent, "State") == "COMPLETED", "the parent to end")
    site.starts_in_time(child, ended := site.time(parent, "EndTime"), AFTEROK)
    if site.lua:
        client, started = gpufleet.Client(), site.time(child, "StartTime")
        reaches(client, f"hpc/{child}", "running")
        site.run("scancel", child)
        reaches(client, f"hpc/{child}", "cancelled")
        trace, fleet = client.export("history")
        (job,) = gpufleet.read_trace(trace).jobs.filter(job_id=f"hpc/{child}").to_dicts()
        assert (job["qos"], job["partition"], job["recorded_delay"] <= started - ended + 1) == ("normal", "gpu", True)
        assert gpufleet.simulate(trace, fleet, "slurm").summary["jobs"]["finished"] >= 2


def test_a_failing_prolog_drains_one_node(site):
    (site.folder / "fail-prolog").touch()
    try:
        job = site.sbatch("--gpus=8", user=ALICE)
        until(lambda: "held" in site.field(job, "Reason") and site.jobs("pending"), "Slurm to hold the job")
    finally:
        (site.folder / "fail-prolog").unlink()
    site.starts_in_time(site.sbatch("--gpus=8", user=BOB))
    books(site, 8)
    (drained,) = site.run("sinfo", "--noheader", "--Node", "--states=drain", "--format=%N").split()
    site.run("scontrol", "update", f"NodeName={drained}", "State=RESUME")
    assert (site.field(job, "PriorityLong"), site.field(job, "RestartCnt")) == ("0", "1")


def test_jobs_run_when_the_service_is_down_or_has_handed_them_back(cluster):
    site = cluster
    try:
        with site.serving(lease=10):
            busy = fill(site)
            waiting, later = site.sbatch("--gpus=1", user=ALICE), site.sbatch("--begin=now+1hour", user=ALICE)
            begin = site.time(later, "EligibleTime")
            site.is_waiting(waiting)
        new = site.sbatch("--gpus=1", "--comment=my own", user=BOB)
        site.run("scancel", busy)
        until(lambda: site.schedule(later) and set(site.jobs("running")) == {waiting, new}, "Slurm to run them")
        assert site.field(new, "Comment") == "my own"

        array = site.sbatch("--gpus=1", "--array=1-2", user=BOB)
        saved({"clusters": [{"name": "hpc", "backend": {"kind": "slurm", "conf": str(site.conf)}}]})
        released = hand_back("fleet.yaml")["hpc"].released
        assert sorted(released) == sorted([later, f"{array}_1", f"{array}_2"] * site.lua)
        site.starts_in_time(f"{array}_2", seconds=10)
        assert (site.time(later, "EligibleTime"), "gpufleet" in site.field(later, "admin_comment")) == (begin, False)
    finally:
        site.clear()
