"""Rented jobs against a real Slurm. While a test does not call the backend, the service is as good as down."""

import time
from dataclasses import replace

import pytest

import gpufleet
from gpufleet.backends.base import Launch, Phase
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.slurm import hand_back

from support.serving import saved
from support.slurm import ALICE, until
from support.slurm_backend import CHECKPOINTING, OFFER, backend_for, launch, reaches, submission
from support.watching import reaches as is_shown

pytestmark = pytest.mark.live

OVERRUN = 30 + 5  # the controller's interval, and the test cluster's KillWait


@pytest.fixture
def backend(slurm, tmp_path):
    made = backend_for(slurm, tmp_path / "hpc")
    made.poll()
    return made


def rented(slurm, backend, *options, task="", seconds=3600, **how):
    job = slurm.sbatch(*OFFER, "--gpus=1", *options, user=ALICE, **how) + task
    reaches(backend, job, Phase.WAITING)
    backend.start(Launch(job, (), "rented", deadline=time.time() + seconds))
    reaches(backend, job, Phase.RUNNING)
    return job


def seconds_of(slurm, job, field):
    return int(slurm.run("env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", "-t", "all", "-j", job, "-O", field))


def test_says_whether_a_job_can_restart_and_how_long_its_stop_takes(slurm, backend):
    for option, restartable, grace in [
        ("--time=5", True, 20 + OVERRUN),
        ("--time=5 --no-requeue", False, 20 + OVERRUN),
        ("--time=30 --signal=B:USR1@300", True, 300 + 30 + OVERRUN),
    ]:
        job = slurm.sbatch(*OFFER, script=f"#SBATCH --gpus=1 {option}\nsleep 600", user=ALICE)
        for spec in (backend.read(submission(f"--gpus=1 {option}")), reaches(backend, job, Phase.WAITING).spec):
            assert (spec.job.restartable, spec.job.grace) == (restartable, grace)


def test_the_cap_holds_while_the_service_is_down_and_the_job_then_runs_at_home(slurm):
    busy = slurm.sbatch("--nodes=3", "--gpus-per-node=8")
    until(lambda: slurm.field(busy, "State") == "RUNNING", "the owned nodes to fill")
    hpc = {"name": "hpc", "backend": {"kind": "slurm", "conf": str(slurm.conf), "interval": 0.5}}
    sky = {"name": "sky", "price_per_gpu_hour": 3600, "backend": {"cluster": "hpc", "partition": "cloud"}}
    fleet = saved({"clusters": [hpc], "clouds": [sky], "spending_cap": {"amount": 150, "lease": 60}})  # 1 a second
    job, began = slurm.sbatch(*OFFER, "--gpus=1", user=ALICE), time.time()
    with gpufleet.serve(fleet, "no-wait", port=0, rate_limit=1000):
        assert is_shown(gpufleet.Client(), f"hpc/{job}", "running")["cluster"] == "sky"
    until(lambda: slurm.field(job, "State") == "PENDING", "Slurm to requeue it", began + 150 - time.time())
    slurm.run("scancel", busy)
    with gpufleet.serve(fleet, "no-wait", port=0, rate_limit=1000):
        until(lambda: slurm.field(job, "NodeList").startswith("gpu"), "it to run again")
        view = is_shown(gpufleet.Client(), f"hpc/{job}", "running")
    assert view["restarts"] == 1
    assert 60 < view["cost"] <= 150


def test_slurm_requeues_a_job_by_its_deadline_and_no_other_task_of_its_array(slurm, backend):
    job = rented(slurm, backend, "--array=0-1", "--time=90", task="_1", script=CHECKPOINTING)
    sibling = job.replace("_1", "_0")
    backend.start(launch(sibling, gpu1=1))
    deadline = time.time() + OVERRUN + 22
    backend.extend(job, deadline)
    until(lambda: slurm.field(job, "State") == "PENDING", "the deadline")
    left = time.time()
    assert left < deadline
    assert slurm.written("place")
    time.sleep(3)
    slurm.run("scontrol", "release", job, user=ALICE, check=False)
    assert slurm.field(job, "PriorityLong") == "0"

    report = reaches(backend, job, Phase.WAITING)
    assert report.ended == pytest.approx(left, abs=2.5)
    assert [slurm.field(job, name) for name in ("TimeLimit", "Partition")] == ["1:30:00", "gpu"]
    assert [slurm.field(sibling, name) for name in ("State", "RestartCnt")] == ["RUNNING", "0"]


def test_a_job_that_timed_out_at_its_deadline_is_requeued_afterwards(slurm, backend):
    job = rented(slurm, backend)
    backend.extend(job, time.time() + OVERRUN + 4)
    slurm.run("strigger", "--clear", f"--jobid={job}")
    until(lambda: slurm.field(job, "State") == "TIMEOUT", "the time limit")
    ended = seconds_of(slurm, job, "EndTime")
    time.sleep(1.5)
    report = backend.poll().jobs[job]
    assert (report.phase, report.ended, report.spec.job.time_limit) == (Phase.WAITING, ended, None)
    assert slurm.field(job, "TimeLimit") == "UNLIMITED"


def test_a_deadline_is_extended_as_far_as_the_jobs_own_limit_and_no_further(slurm, backend, tmp_path):
    began = time.time()
    job = rented(slurm, backend, "--time=180")
    assert began + 3600 - OVERRUN - 1 <= seconds_of(slurm, job, "EndTime") <= time.time() + 3600 - OVERRUN
    reborn = backend_for(slurm, tmp_path / "hpc")
    assert reborn.poll().jobs[job].spec.job.time_limit == 180 * 60
    reborn.extend(job, int(began) + 7200)
    assert seconds_of(slurm, job, "EndTime") == int(began) + 7200 - OVERRUN
    assert len(slurm.run("strigger", "--get", "--noheader", f"--jobid={job}").splitlines()) == 1
    reborn.poll()
    reborn.extend(job, began + 86_400)
    assert seconds_of(slurm, job, "EndTime") == seconds_of(slurm, job, "StartTime") + 180 * 60
    assert slurm.run("strigger", "--get", "--noheader", f"--jobid={job}") == ""
    assert slurm.field(job, "RestartCnt") == "0"


def test_a_job_that_is_stopped_or_handed_back_keeps_no_deadline(slurm, backend, tmp_path):
    stopped, handed = (rented(slurm, backend, "--time=180") for _ in range(2))
    backend.stop(stopped, "to come home")
    reaches(backend, stopped, Phase.WAITING)
    (tmp_path / "fleet.yaml").write_text(f"clusters: [{{name: hpc, backend: {{kind: slurm, conf: {slurm.conf}}}}}]")
    assert hand_back(tmp_path / "fleet.yaml")["hpc"].running == [handed]
    for job in (stopped, handed):
        assert slurm.field(job, "TimeLimit") == "3:00:00"
        assert slurm.run("strigger", "--get", "--noheader", f"--jobid={job}") == ""


def test_a_submitted_job_that_is_stopped_keeps_the_output_of_its_earlier_runs(slurm, backend):
    script, body = "echo run $SLURM_RESTART_COUNT; sleep 600", {"cwd": str(slurm.scratch)}
    backend.create_held("job-a", submission("--gpus=1 -o out", script=script, body=body, checkpointable=True))
    reaches(backend, "job-a", Phase.WAITING)
    for said in ("run", "run 1"):
        backend.start(launch("job-a", gpu1=1))
        until(lambda said=said: f"{said}\n" in slurm.written("out"), "its output")
        reaches(backend, "job-a", Phase.RUNNING)
        backend.stop("job-a", "to move it")
        reaches(backend, "job-a", Phase.WAITING)
    assert "run\n" in slurm.written("out")


def test_a_job_whose_output_cannot_be_saved_is_rented_without_a_deadline(slurm, backend):
    job = slurm.sbatch(*OFFER, "--gpus=1", "--time=90", "--output=%j.%N", user=ALICE)
    assert reaches(backend, job, Phase.WAITING).spec.job.restartable
    with pytest.raises(RefusedError, match="would empty its output"):
        backend.start(Launch(job, (), "rented", deadline=time.time() + 600))
    assert not backend.poll().jobs[job].spec.job.restartable  # so the cap must cover its whole time limit
    backend.start(Launch(job, (), "rented", deadline=time.time() + 6000))
    reaches(backend, job, Phase.RUNNING)
    assert slurm.field(job, "TimeLimit") == "1:30:00"
    assert slurm.run("strigger", "--get", "--noheader", f"--jobid={job}") == ""


def test_a_job_is_rented_on_a_node_that_has_been_powered_down_before(slurm, backend):
    for _ in range(2):
        until(lambda: slurm.run("sinfo", "-h", "-p", "cloud", "-o", "%T").split() == ["idle~"], "the nodes to be off")
        slurm.run("scancel", rented(slurm, backend, "--nodelist=cloud1"))
        until(
            lambda: slurm.power_log().count("resume cloud1") == slurm.power_log().count("suspend cloud1"), "suspension"
        )


def test_a_job_on_owned_nodes_has_its_deadline_from_its_start_and_its_own_limit_back_after_a_stop(slurm, backend):
    job, deadline = slurm.sbatch(*OFFER, "--gpus=1", "--time=90", user=ALICE), time.time() + 600
    reaches(backend, job, Phase.WAITING)
    backend.start(replace(launch(job, gpu1=1), deadline=deadline))
    until(lambda: slurm.field(job, "State") == "RUNNING", "its start")
    assert (slurm.field(job, "NodeList"), seconds_of(slurm, job, "EndTime") <= deadline) == ("gpu1", True)
    reaches(backend, job, Phase.RUNNING)
    backend.extend(job, deadline + 600)
    assert seconds_of(slurm, job, "EndTime") == pytest.approx(deadline + 600 - OVERRUN, abs=2)
    backend.stop(job, "its budget is spent")
    reaches(backend, job, Phase.WAITING)
    assert slurm.field(job, "TimeLimit") == "1:30:00"
