"""`usage` of the service."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import gpufleet
from gpufleet.controller.state.usage import running_runs
from gpufleet.controller.storage.archive import apply_retention
from gpufleet.controller.storage.runs import all_runs
from gpufleet.model.cloud import Cloud
from gpufleet.model.units import DAY, HOUR
from gpufleet.study.usage.query import query_of
from gpufleet.study.usage.records import of_service
from gpufleet.study.usage.totals import summary_of

from support.build import command
from support.live import Bench, Memory
from support.serving import WAIT, saved, until

NOW = 20_000 * DAY
STORED = Path(__file__).parents[1] / "controller" / "stored" / "v1.sql"


def by_team(bench, *keys, prices=()):
    runs = [*all_runs(bench.database), *running_runs(bench.controller)]
    found = summary_of(of_service(runs, prices, "USD"), query_of())
    return {row["name"]: tuple(row[key] for key in keys) for row in found["rows"]}


def test_each_run_counts_and_the_time_between_them_does_not_also_once_it_is_archived():
    cluster = Memory("c", [8])
    cluster.add("fragile", 8, team="red", time=NOW - 600)
    bench = Bench(cluster, policy="fifo", now=NOW).settle().settle(HOUR)
    cluster.let_go("fragile")
    cluster.add("theirs", 8, on="n0", managed=False, team="blue", time=bench.now)
    bench.settle().settle(3 * HOUR)
    cluster.finish("theirs")
    bench.settle().settle(2 * HOUR)
    expected = {"red": (1, 24, 600, 8, 48), "blue": (1, pytest.approx(24, abs=0.01), 0, 0, pytest.approx(48, abs=0.01))}
    keys = "jobs", "gpu_hours", "mean_wait", "lost_gpu_hours", "cost"
    assert by_team(bench, *keys, prices=(("any", 2),)) == expected
    cluster.finish("fragile")
    bench.settle()
    apply_retention(bench.database, NOW + 300 * DAY, DAY)
    assert bench.database.read("SELECT count(*) FROM runs") == [(3,)]  # a yearly budget may still count them
    apply_retention(bench.database, NOW + 400 * DAY, DAY)
    assert bench.database.read("SELECT count(*) FROM runs") == [(1,)]
    assert by_team(bench, *keys, prices=(("any", 2),)) == expected


def test_the_jobs_of_a_stored_database_count_once_beside_new_ones():
    Path("state").mkdir()
    with closing(sqlite3.connect("state/gpufleet.db")) as database:
        database.executescript(STORED.read_text())
    cluster = Memory("c", [8], clouds=["sky"])
    cluster.reachable = False
    bench = Bench(cluster, Memory("d", [4]), policy="no-wait", clouds=(Cloud("sky", 2.0),), now=1_003_600.0)
    bench.clusters[1].add("new", 4, team="new", time=bench.now)
    bench.settle().clusters[1].finish("new")
    bench.settle(HOUR)
    for _ in range(2):
        old, new = sorted(all_runs(bench.database))
        assert (old.job, old.cluster, old.gpus, old.until - old.start, old.hourly) == ("2", "sky", 8, 1800, 16)
        assert (new.job, new.gpus, new.until - new.start) == ("d/new", 4, HOUR)
        apply_retention(bench.database, bench.now + 2 * DAY, DAY)


def test_any_user_sees_usage_and_budgets_while_jobs_run_and_the_folder_answers_afterwards(capsys):
    local = {"name": "here", "nodes": [{"count": 1, "gpus": 2, "gpu_type": "H100"}], "backend": {"kind": "local"}}
    teams = [{"name": "red", "budget": {"gpu_hours": 3, "period": time.time() / 100.5}}]  # we are halfway through one
    fleet = saved({"clusters": [local], "teams": teams, "gpu_prices": {"H100": HOUR}, "currency": "EUR"})
    with gpufleet.serve(fleet, "fifo", port=0, rate_limit=1000):
        owner, began = gpufleet.Client(), time.time()
        try:
            with pytest.raises(gpufleet.InputError, match="team red has a budget, so it needs a time limit"):
                owner.submit(["true"], team="red")
            job = owner.submit(["sh", "-c", WAIT], gpus=2, team="red", time_limit="1h", name="secret")["job"]["id"]
            until(lambda: owner.job(job)["phase"] == "running")
            dry_run = owner.submit(["true"], gpus=2, team="red", time_limit="1h", dry_run=True)
            assert dry_run["job"]["cause"] == "gpu-hour-budget"
            reader = gpufleet.Client(token=owner.create_token("eve", read_only=True)["secret"])
            found = until(lambda: (each := reader.usage("team,user"))["total"]["cost"] and each)
            assert 0 < found["total"]["cost"] < 2 * (time.time() - began)
            assert (found["rows"][0]["team"], found["currency"], "secret" in str(found)) == ("red", "EUR", False)
            assert " of 3 GPU-hours, until " in command(capsys, "status").out
        finally:
            Path("go").touch()
        owner.wait(job)
        total = owner.usage()["total"]
    assert command(capsys, "usage --json").json["total"] == total
