import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import distributed
import pytest

import gpufleet
from gpufleet import InputError
from gpufleet.study.runner import replays

from support.build import command
from support.serving import until

VARY = {"load": [0.6, 1.1], "reserve.quantile": [0.5, 0.9]}


@pytest.fixture(autouse=True)
def _trace():
    gpufleet.generate("jobs.csv", jobs=600, gpus=64, load=0.8)


def sweep(out, **options):
    return gpufleet.sweep("jobs.csv", "8x8", ["fifo", "easy"], vary=VARY, repeats=2, out=out, **options)


def test_a_row_for_each_replay_agrees_with_that_replay(capsys):
    line = "sweep jobs.csv --fleet 8x8 --policy fifo --policy easy --vary compress=1,2 --vary reserve.quantile=0.5,0.9"
    rows = command(capsys, f"{line} --vary fleet=8x8,9x8 --json").json["rows"]
    assert [row["reserve.quantile"] for row in rows if row["policy"] == "fifo"] == [None] * 4
    assert len(rows) == 12 == len(Path("gpufleet-out/sweep.csv").read_text().splitlines()) - 1
    last = rows[-1]
    assert (last["policy"], last["compress"], last["fleet"], last["reserve.quantile"]) == ("easy", 2, "9x8", 0.9)
    assert last["mean_delay"] == gpufleet.simulate("jobs.csv", "9x8", "easy", compress=2).summary["mean_delay"]


def test_a_resumed_sweep_replays_all_if_a_stage_has_changed(monkeypatch):
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text("[gpufleet.stages]\norder.mine = my_stage:Mine\n")
    Path("my_stage.py").write_text("# first version")
    monkeypatch.syspath_prepend(Path.cwd())
    replay, calls = replays.replay, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return replay(*arguments)

    monkeypatch.setattr(replays, "replay", counted)
    with pytest.raises(KeyboardInterrupt):
        sweep("out")
    Path("my_stage.py").write_text("# second version")
    assert len(sweep("out")) == len(calls) - 3


def test_an_interrupted_sweep_replays_only_what_is_left(monkeypatch):
    whole, replay, calls = sweep(None), replays.replay, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return replay(*arguments)

    monkeypatch.setattr(replays, "replay", counted)
    with pytest.raises(KeyboardInterrupt):
        sweep("out")
    shares = []
    assert sweep("out", progress=shares.append).equals(whole)
    assert len(calls) == len(whole) + 1
    assert (min(shares), max(shares)) == (pytest.approx(5 / 12, abs=0.09), 1)
    assert {path.name for path in Path("out").iterdir()} == {"sweep.csv", ".gpufleet-checksums"}


def test_the_table_is_the_same_on_local_cores_and_on_dask_even_if_a_worker_is_killed():
    sweep("local", workers=2)
    with ExitStack() as stack:

        def start(*words):
            line = [
                sys.executable,
                "-m",
                "dask",
                *words,
                "--host=127.0.0.1",
                "--no-dashboard",
                "--scheduler-file=dask.json",
            ]
            process = stack.enter_context(
                subprocess.Popen([*line, "--dashboard-address=127.0.0.1:0"], stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        start("scheduler", "--port=0")
        until(Path("dask.json").exists)
        workers = [start("worker", "--no-nanny", "--nthreads=1", f"--local-directory={Path.cwd()}") for _ in range(2)]
        with distributed.Client(scheduler_file="dask.json", set_as_default=False) as client:
            client.wait_for_workers(2, 120)
            address = client.scheduler.address
        sweep("dask", dask=address)
        sweep("killed", dask=address, progress=lambda share: workers[0].kill())
        assert workers[0].wait(10) == -9
    assert len({Path(out, "sweep.csv").read_bytes() for out in ("local", "dask", "killed")}) == 1


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"load": ["high"]}, "--vary load cannot be 'high'"),
        ({"load": [1], "compress": [2]}, "either load or compress"),
        ({"restart-cost": [-1]}, "--restart-cost cannot be"),
        ({"room.margn": [2]}, "margin"),
        ({"seed": []}, "lacks a value"),
        ({"seed": range(999), "jitter": range(999)}, "998,001 replays"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_replay(vary, message):
    with pytest.raises(InputError, match=message):
        gpufleet.sweep("jobs.csv", "8x8", vary=vary)
