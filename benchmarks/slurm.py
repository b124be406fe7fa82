"""What the service costs a real Slurm controller that has a long queue. It needs what `make test-live` installs."""

import json
import logging
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import gpufleet
from benchmarks.output import CannotRunError, table, target
from gpufleet.backends.slurm import SlurmBackend
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import read_queue
from gpufleet.backends.slurm.jobs.comments import AdminComment
from gpufleet.formats.backends.slurm import SlurmSection

JOBS, TASKS = int(os.environ.get("GPUFLEET_SLURM_JOBS", "50000")), 50
WINDOW = max(JOBS / 200, 100)  # seconds, in which a queue of that length is listed at least twice
PROBES = 5
SETTLED = 3  # polls


def _cpu(slurm):
    """Seconds used so far by slurmctld, and by this process with the commands that it has run."""
    pid = (slurm.folder / "run/slurmctld.pid").read_text().strip()
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), sum(os.times()[:4])


def _cpu_for(slurm, work):
    before = _cpu(slurm)
    work()
    return [after - earlier for after, earlier in zip(_cpu(slurm), before, strict=True)]


def _fill_queue(slurm, commands):
    """Jobs that wait for a busy node, with leases as a service that has been running would have left them.

    Arrays are much quicker to submit. Changing their tasks gives each a record of its own, as a plain job has.
    """
    slurm.sbatch("--gpus=8", "--nodelist=gpu1", script="sleep 36000")
    draw = random.Random(0)
    leases = [JOBS * min(draw.random(), draw.random()) for _ in range(JOBS // TASKS)]  # what is left of a uniform one

    def submit(lease):
        array = slurm.sbatch(f"--array=1-{TASKS}", "--gpus=8", "--nodelist=gpu1", "--time=60")
        admin = AdminComment(until=int(time.time() + lease + 60))
        tasks = [f"{array}_[1-{TASKS - 1}]", f"{array}_{TASKS}"]
        commands.update(tasks, AdminComment=admin, StartTime=f"uts{admin.until}")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(submit, leases))


def polling(data, pool):
    if not shutil.which("slurmctld") or os.geteuid():
        raise CannotRunError("This needs root, and Slurm on PATH.")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.live_site import LUA
    from support.slurm import Slurm, until

    conf, waits = f"MaxJobCount={2 * JOBS}\nJobSubmitPlugins=lua\nMessageTimeout=100", []

    polls, poll = [], SlurmBackend.poll

    def counted(backend):
        polls.append(time.monotonic())
        return poll(backend)

    def probe():
        end = time.monotonic() + WINDOW
        for left in range(PROBES, 0, -1):
            job = slurm.sbatch("--gpus=1", "--nodelist=gpu2", "--time=5", script="sleep 10")
            time.sleep(max(end - time.monotonic(), 0) / left)
            until(lambda job=job: slurm.field(job, "State") != "PENDING", "a job that fits to start", 600)
            started, submitted = (slurm.time(job, field) for field in ("StartTime", "SubmitTime"))
            waits.append(started - submitted if "ranks=" in slurm.field(job, "admin_comment") else float("inf"))

    logging.getLogger("gpufleet").setLevel(logging.WARNING)
    with Slurm(conf=conf, default_timings=True, files=[LUA]) as slurm, TemporaryDirectory() as scratch:
        commands, fleet = Commands(SlurmSection(conf=slurm.conf, timeout=600)), Path(scratch, "fleet.yaml")
        backend = {"kind": "slurm", "conf": str(slurm.conf), "timeout": 300}
        fleet.write_text(json.dumps({"clusters": [{"name": "hpc", "backend": backend}]}))
        _fill_queue(slurm, commands)
        listing = _cpu_for(slurm, lambda: read_queue(commands))
        with (
            patch.object(SlurmBackend, "poll", counted),
            gpufleet.serve(fleet, state=Path(scratch, "state"), port=0),
        ):
            until(lambda: len(polls) > SETTLED, "the service to settle", 1800)
            began = time.monotonic()
            served = _cpu_for(slurm, probe)
            seconds, count = time.monotonic() - began, sum(each > began for each in polls)
    rows = [
        ("Listing the queue once", *(1000 * each for each in listing)),
        (
            f"Each of {count} polls in {seconds:.0f} s, all told",
            *(1000 * each / count for each in served),
        ),
    ]
    table(f"Milliseconds of CPU, with {JOBS:,} jobs waiting", ["Work", "slurmctld", "gpufleet and its commands"], rows)
    print(f"Jobs that fit waited {', '.join(f'{wait:.0f}' for wait in waits)} s.")
    target("slurmctld's percent of a core", 100 * served[0] / count / SlurmSection().interval, "<=", 10)
    target("the longest wait of a job that fits, in seconds", max(waits), "<=", 20)
