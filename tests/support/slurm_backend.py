"""The Slurm backend, and jobs for it, as tests want them."""

from gpufleet.backends.base import Launch, PlacedTask, Setup, Submission
from gpufleet.backends.slurm import SlurmBackend
from gpufleet.formats.backends.base import PoolSection
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.model.units import GPU

from support.slurm import ALICE, until

OFFER = "--hold", "--comment=gpufleet"

# It notes each step once, and saves its place only when it is told to stop.
CHECKPOINTING = """\
step=$(cat place 2>/dev/null || echo 0)
trap 'stopping=yes' TERM
squeue -h -j $SLURM_JOB_ID -o %N >>runs
until [ -e finish ] || [ "$stopping" ]; do step=$((step + 1)); echo $step >>steps; sleep 0.2; done
echo $step >place
"""


def backend_for(slurm, folder, shadow=False, **settings):
    clouds = {"rented": PoolSection(partition="cloud")} if slurm.cloud_nodes else {}
    return SlurmBackend(Setup("hpc", SlurmSection(conf=slurm.conf, **settings), folder, clouds=clouds, shadow=shadow))


def submission(*options, script="sleep 600", user=ALICE, body=(), **fields):
    text = "".join(f"#SBATCH {option}\n" for option in options)
    return Submission(user, "slurm", {"script": f"#!/bin/sh\n{text}{script}\n", **dict(body)}, **fields)


def launch(job, **gpus):
    return Launch(job, tuple(PlacedTask(node, count * GPU) for node, count in gpus.items()))


def reaches(backend, job, phase):
    """The job's report, once it is in that phase."""
    return until(
        lambda: (report := backend.poll().jobs.get(job)) and report.phase is phase and report, f"{job} {phase}"
    )


def gpus_of(report):
    return {task.node: task.gpus // GPU for task in report.tasks}
