"""A job as the backend sees it, against its row in sacct."""

import random
import shlex

import pytest

from gpufleet import simulate
from gpufleet.backends.base import Phase
from gpufleet.formats.trace.importers.sacct import EXPORT
from gpufleet.model.job import Request
from gpufleet.model.units import GPU

from support.bookings import bookings
from support.build import write
from support.invariants import check_run
from support.slurm import ALICE, until
from support.slurm_backend import OFFER, backend_for, launch, reaches

pytestmark = pytest.mark.live


def random_options(draw):
    nodes, kind = draw.randint(1, 3), draw.choice(["", "h100:"])
    gpus = draw.choice(
        [
            f"-N{nodes} --gpus-per-node={kind}{draw.randint(1, 8)}",
            f"-N{nodes} --gpus={kind}{draw.randint(nodes, 8)}",
            f"--gpus={kind}{draw.randint(1, 20)}",
            f"-N{nodes} --ntasks-per-node=2 --gpus-per-task={draw.randint(1, 4)}",
        ]
    )
    cpus = draw.choice(["", f"-c{draw.randint(2, 6)}", f"--cpus-per-gpu={draw.randint(1, 4)}"])
    return f"{gpus} {cpus} {draw.choice(['', '--mem=10G', '--mem-per-cpu=512', '--mem-per-gpu=2G'])}"


def test_the_backend_and_a_replay_of_sacct_book_the_same(slurm, tmp_path):
    draw, backend, live = random.Random(0), backend_for(slurm, tmp_path / "hpc"), {}
    for options in (random_options(draw) for _ in range(16)):
        job = slurm.sbatch(*OFFER, *options.split(), script="sleep 1", user=ALICE)
        request = reaches(backend, job, Phase.WAITING).spec.job.request
        nodes = request.workers or -(-request.gpus // (8 * GPU))
        live[job] = options, request, nodes
        backend.start(launch(job, **dict.fromkeys(slurm.nodes[:nodes], 1)))
    export = "env", *shlex.split(EXPORT), "-j", ",".join(live)
    write("jobs.psv", until(lambda: (text := slurm.run(*export)).count("COMPLETED") == len(live) and text, "sacct"))
    with bookings() as replayed:
        check_run(simulate("jobs.psv", slurm.conf, "greedy"))

    for job, (options, request, nodes) in live.items():
        groups, tasks = replayed[job]
        if request.workers:
            assert groups == request.groups, options
        else:  # it fills one node before the next, and sacct does not say how its GPUs were divided
            ran = Request(groups)
            assert (ran.gpus, len(tasks), ran.gpu_types) == (request.gpus, nodes, request.gpu_types), options
            assert (ran.cpus, ran.memory) == pytest.approx((request.cpus, request.memory), abs=nodes), options
    assert any(len(request.groups) > 1 for _, request, _ in live.values())
