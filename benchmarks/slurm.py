"""What the service costs a real Slurm controller that has a long queue. It needs what `make test-live` installs."""

import json
import logging
import os
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import gpufleet
from benchmarks.output import table, target
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import read_queue
from gpufleet.formats.backends.slurm import SlurmSection

JOBS, TASKS = 50_000, 10
WINDOW = 250.0  # seconds, in which a queue of that length is listed twice
PROBES = 5


def _cpu(slurm):
    """Seconds used so far by slurmctld, and by this process with the commands that it has run."""
    pid = (slurm.folder / "run/slurmctld.pid").read_text().strip()
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), sum(os.times()[:4])


def _share_of_a_core(slurm, work, seconds=None):
    before, began = _cpu(slurm), time.monotonic()
    work()
    seconds = seconds or time.monotonic() - began
    return [100 * (after - earlier) / seconds for after, earlier in zip(_cpu(slurm), before, strict=True)]


def _fill_queue(slurm):
    """Arrays are much quicker to submit. Changing their tasks gives each a record of its own, as a plain job has."""
    slurm.sbatch("--gpus=8", "--nodelist=gpu1", script="sleep 36000")
    options = f"--array=1-{TASKS}", "--gpus=8", "--nodelist=gpu1", "--time=60"
    arrays = [slurm.sbatch(*options) for _ in range(JOBS // TASKS)]
    commands = Commands(SlurmSection(conf=slurm.conf, timeout=600))
    commands.update([f"{array}_[1-{TASKS - 1}]" for array in arrays], Name="waiting")
    return commands


def polling(data, pool):
    if not shutil.which("slurmctld") or os.geteuid():
        print("Skipped: this needs root, and Slurm on PATH.")
        return
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.live_site import LUA
    from support.slurm import Slurm, until

    conf, waits = f"MaxJobCount={2 * JOBS}\nJobSubmitPlugins=lua\nMessageTimeout=60", []

    def probe():
        end = time.monotonic() + WINDOW
        for left in range(PROBES, 0, -1):
            job = slurm.sbatch("--gpus=1", "--nodelist=gpu2", "--time=5", script="sleep 10")
            time.sleep(max(end - time.monotonic(), 0) / left)
            started, submitted = (slurm.time(job, field) for field in ("StartTime", "SubmitTime"))
            waits.append(started - submitted if "ranks=" in slurm.field(job, "admin_comment") else float("inf"))

    logging.getLogger("gpufleet").setLevel(logging.WARNING)
    with Slurm(conf=conf, default_timings=True, files=[LUA]) as slurm, TemporaryDirectory() as scratch:
        commands, fleet = _fill_queue(slurm), Path(scratch, "fleet.yaml")
        backend = {"kind": "slurm", "conf": str(slurm.conf), "timeout": 300}
        fleet.write_text(json.dumps({"clusters": [{"name": "hpc", "backend": backend}]}))
        alone = _share_of_a_core(slurm, lambda: time.sleep(60))
        listing = _share_of_a_core(slurm, lambda: read_queue(commands), seconds=SlurmSection().interval)
        began = time.monotonic()

        def all_deferred():
            time.sleep(20)
            begins = commands.run("squeue", "--noheader", "--states=pending", "--Format=EligibleTime").split()
            return all(begin.isdigit() and int(begin) > time.time() for begin in begins)

        with gpufleet.serve(fleet, state=Path(scratch, "state"), port=0):
            until(all_deferred, "the queue to be taken over", 3600)
            print(f"{JOBS:,} jobs were taken over in {time.monotonic() - began:.0f} s.")
            time.sleep(30)
            served = _share_of_a_core(slurm, probe)
    rows = [
        ("Slurm alone", alone[0], None),
        ("Listing the queue at every poll", *listing),
        ("The whole service", *served),
    ]
    table(f"Percent of a core, with {JOBS:,} jobs waiting", ["", "slurmctld", "The client"], rows)
    target("slurmctld's percent of a core, with the service", served[0], "<=", 10)
    target("the longest wait of a job that fits, in seconds", max(waits), "<=", 20)
