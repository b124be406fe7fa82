"""The PyTorch lines of the docs, run as a job that is stopped. `make test-pytorch` installs PyTorch and runs this."""

import os
import re
import sys

import pytest

import gpufleet

from support.build import write
from support.manual import text_of
from support.serving import until

AROUND = """\
import os, time, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
total_steps = 3000

def train_one_step(step):
    optimizer.zero_grad()
    model(torch.full((4,), step % 7.0)).square().sum().backward()
    optimizer.step()
    print("step", step)
    while step == 1500 and os.environ["GPUFLEET_RESTARTS"] == "0" and "PAUSE" in os.environ:
        time.sleep(1)

{example}
print("result", model.weight.tolist())
"""


@pytest.mark.usefixtures("no_job_outlives_the_test")
def test_a_stopped_job_resumes_from_its_save_and_ends_as_if_it_had_not_been_stopped():
    example = re.search(r"```python\n(.*?torch\.save.*?)```", text_of("checkpoints.md"), re.DOTALL)[1]
    words = [sys.executable, write("train.py", AROUND.format(example=example))]
    path = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    with gpufleet.serve(gpus=1, port=0, rate_limit=1000):
        client = gpufleet.Client()

        def log(job):
            return b"".join(client.logs(job)).decode()

        stopped = client.submit(words, save_file="a.pt", checkpoint_interval=20, env=path | {"PAUSE": "1"})["job"]["id"]
        until(lambda: "step 1500\n" in log(stopped) and client.job(stopped)["saved_at"], deadline=180)
        steady = client.submit(words, save_file="b.pt", priority=1, env=path)["job"]["id"]
        ends = [client.wait(job, timeout=300) for job in (stopped, steady)]
        assert [(end["phase"], end["restarts"]) for end in ends] == [("succeeded", 1), ("succeeded", 0)]
        assert re.findall(r"step (\d+)", log(stopped)) == [*map(str, [*range(1501), *range(1000, 3000)])]
        assert log(stopped).rpartition("result")[2] == log(steady).rpartition("result")[2]
