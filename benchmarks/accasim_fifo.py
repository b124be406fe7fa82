"""Times AccaSim's FIFO on Venus as one cluster, with a core standing for a GPU. It has an environment of its own."""

import collections
import collections.abc
import contextlib
import csv
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

collections.Mapping = collections.abc.Mapping  # AccaSim predates Python 3.10

from accasim.base.allocator_class import FirstFit  # noqa: E402
from accasim.base.scheduler_class import FirstInFirstOut  # noqa: E402
from accasim.base.simulator_class import Simulator  # noqa: E402

with Path(sys.argv[1]).open() as file:
    jobs = [(job["submit_time"], job["duration"], job["gpu_num"]) for job in csv.DictReader(file)]

with TemporaryDirectory() as scratch:
    workload, system = Path(scratch, "venus.swf"), Path(scratch, "system.json")
    rows = (
        f"{n} {at} -1 {lasts} {gpus} -1 1 {gpus} {lasts} 1 1 1 1 1 1 1 -1 -1\n"
        for n, (at, lasts, gpus) in enumerate(jobs, 1)
    )
    workload.write_text("".join(rows))
    nodes = {"groups": {"node": {"core": 8, "mem": 10**9}}, "resources": {"node": 135}}
    system.write_text(json.dumps(nodes | {"equivalence": {"processor": {"core": 1}}, "start_time": 0}))
    quiet = {"scheduling_output": False, "statistics_output": False, "show_statistics": False}
    with contextlib.redirect_stdout(sys.stderr):
        simulator = Simulator(
            str(workload), str(system), FirstInFirstOut(FirstFit()), RESULTS_FOLDER_PATH=scratch, **quiet
        )
        began = time.process_time()
        simulator.start_simulation()
        spent = time.process_time() - began

if simulator.dispatched_jobs != len(jobs):
    sys.exit(f"AccaSim ran {simulator.dispatched_jobs} of {len(jobs)} jobs")
print(json.dumps({"replay_cpu_seconds": spent}))
