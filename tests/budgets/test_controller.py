"""Teams' budgets in the service, where stops take time, and the service can be down or restored."""

import shutil
from pathlib import Path

import pytest

from gpufleet.backends.base import Phase
from gpufleet.controller.state.usage import release_budgets
from gpufleet.controller.status.teams import JobTotals
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.recovery import recover
from gpufleet.model.budget import Budget
from gpufleet.model.cloud import Cloud
from gpufleet.model.fleet import Queue
from gpufleet.model.units import DAY, HOUR

from support.live import Bench, Memory

NOW = 20_000 * DAY  # 2024-10-04
MARGIN = 60 + 30  # for a start, and for a renewal to reach the cluster


def red(gpu_hours=None, **budget):
    return (Queue("red", budget=Budget(gpu_hours, **{"period": DAY} | budget)),)


def running(gpu_hours, **job):
    cluster = Memory("c", [8, 8])
    cluster.add("job", 8, team="red", time=NOW, **job)
    return cluster, Bench(cluster, policy="fifo", teams=red(gpu_hours), now=NOW).settle()


def budget(bench):
    return JobTotals(bench.controller).teams[0].budgets[0]


def follow(bench, until):
    while bench.now < until:
        bench.settle(min(bench.wake_at, until) - bench.now, rounds=4)


def test_a_job_is_stopped_in_time_even_if_it_uses_its_grace_and_goes_on_in_the_next_period():
    cluster, bench = running(30, checkpointable=True, grace=600)
    cluster.prompt = False
    while cluster.jobs["job"].phase is Phase.RUNNING:
        follow(bench, bench.wake_at)
    bench.settle(600)
    cluster.let_go("job")
    assert 29.5 < budget(bench.settle()).used <= 30
    assert cluster.told["job"].endswith("budget of 30 GPU-hours for the period to 2024-10-05 00:00 UTC")
    follow(bench, NOW + DAY + 1)
    assert (cluster.jobs["job"].phase, cluster.jobs["job"].starts) == (Phase.RUNNING, 2)


def test_a_job_whose_report_names_no_devices_is_adopted_once(caplog):
    cluster = Memory("c", [8])
    cluster.assigns_devices = True
    cluster.add("job", 4, on="n0", team="red", time=NOW, checkpointable=True)
    bench = Bench(cluster, policy="fifo", teams=red(30), now=NOW).settle()
    run = bench.controller.records["c/job"].run
    follow(bench, NOW + 1.5 * HOUR)
    assert (bench.controller.records["c/job"].run, caplog.text) == (run, "")
    assert budget(bench).used == pytest.approx(6)


def test_reports_that_can_never_be_booked_do_not_keep_other_jobs_from_starting(caplog):
    cluster = Memory("c", [8])
    cluster.assigns_devices = True
    cluster.add("job", 1, on="n0", team="red", time=NOW, checkpointable=True)
    cluster.jobs["job"].tasks = (cluster.jobs["job"].tasks[0]._replace(devices=(99,)),)
    cluster.add("next", 1, time=NOW)
    bench = Bench(cluster, policy="fifo", teams=red(30), now=NOW).settle(rounds=3)
    assert (cluster.jobs["next"].phase, bench.wake_at) == (Phase.RUNNING, NOW + 1)
    assert "still differ after 50 rounds; jobs: c/job" in caplog.text


def test_a_lease_is_a_deadline_in_the_cluster_which_a_restart_keeps():
    cluster, bench = running(30, checkpointable=True)
    assert cluster.jobs["job"].deadline == NOW + HOUR + MARGIN
    follow(bench, NOW + 1.5 * HOUR)
    before = budget(bench)
    assert (before.used, before.committed) == pytest.approx((12, 4 + 8 * MARGIN / HOUR))
    assert budget(bench.restart().settle()) == before
    assert cluster.jobs["job"].deadline == NOW + 2 * HOUR + MARGIN


def test_a_job_that_met_its_deadline_while_the_service_was_down_is_charged_until_then():
    cluster, bench = running(30, checkpointable=True)
    cluster.let_go("job")
    bench.now += 5 * HOUR
    assert budget(bench.restart().settle()).used == pytest.approx(8 * (HOUR + MARGIN) / HOUR)
    assert cluster.jobs["job"].starts == 2


@pytest.mark.parametrize("restarts", [False, True])
def test_an_end_that_is_reported_late_is_charged_once_and_as_it_was(restarts):
    cluster, bench = running(30, time_limit=3 * HOUR)
    cluster.finish("job", NOW + HOUR / 4)
    (bench.restart() if restarts else bench).settle(HOUR)
    assert (budget(bench).used, budget(bench).committed) == (2, 0)
    assert budget(bench.restart().settle()).used == 2


@pytest.mark.parametrize(("time_limit", "hours"), [(None, 3), (5 * HOUR, 5)])
def test_a_deadline_that_cannot_be_extended_is_given_a_long_term(time_limit, hours):
    cluster, bench = running(50, checkpointable=True, extendable=False, time_limit=time_limit)
    assert cluster.jobs["job"].deadline == NOW + hours * HOUR + MARGIN
    follow(bench.restart().settle(), NOW + hours * HOUR)
    assert (cluster.jobs["job"].deadline, cluster.jobs["job"].starts) == (NOW + hours * HOUR + MARGIN, 1)


def test_a_new_budget_counts_what_was_used_before_it_and_gives_running_jobs_deadlines():
    cluster = Memory("c", [8, 8])
    for name in ("ended", "job"):
        cluster.add(name, 8, team="red", checkpointable=True)
    bench = Bench(cluster, policy="fifo", now=NOW).settle()
    cluster.finish("ended")
    bench.settle(2 * HOUR).edit(cluster, teams=red(100))
    assert budget(bench).used == 32
    assert cluster.jobs["job"].deadline == pytest.approx(NOW + 3 * HOUR, abs=MARGIN)
    assert budget(bench.edit(cluster, teams=red(100, period="month"))).used == 32


def test_another_schedulers_job_counts_and_is_left_alone():
    cluster, bench = running(10, on="n0", managed=False, time_limit=HOUR, checkpointable=True)
    follow(bench, NOW + 3 * HOUR)
    assert budget(bench).used == pytest.approx(24)
    assert (cluster.calls, bench.controller.store.counts["preempt"]) == ([], 0)


def test_a_job_in_a_cluster_that_does_not_answer_keeps_what_it_committed():
    east, west = Memory("east", [8]), Memory("west", [8])
    east.add("job", 8, team="red", time_limit=3 * HOUR)
    bench = Bench(east, west, policy="fifo", teams=red(30), now=NOW).settle()
    east.reachable = False
    west.add("next", 8, team="red", time_limit=3 * HOUR)
    assert bench.restart().settle().view("west/next").cause == "gpu-hour-budget"
    east.reachable = True
    east.finish("job", NOW + 60)
    assert bench.settle(120).view("west/next").phase is Phase.RUNNING


def test_a_rented_job_is_charged_as_it_is_billed():
    cluster = Memory("c", [], clouds=["sky"])
    cluster.add("job", 8, team="red", checkpointable=True)
    cloud = Cloud("sky", 2.5, transfer_cost=3)
    bench = Bench(cluster, policy="no-wait", teams=red(money=70), clouds=(cloud,), now=NOW).settle()
    follow(bench, NOW + 5 * HOUR)
    assert 69 < budget(bench).used == pytest.approx(bench.view("c/job").cost)
    assert budget(bench).used <= 70
    assert bench.view("c/job").cause == "money-budget"


@pytest.mark.parametrize(("keeps_copy", "cause"), [(True, "gpu-hour-budget"), (False, "budget-held")])
def test_a_restore_forgets_nothing_or_else_holds_the_budget(keeps_copy, cause):
    def reopen():
        bench.database = Database(Path("state"))
        recover(bench.database, bench.now)
        return bench.restart().settle()

    cluster = Memory("c", [8])
    bench = Bench(cluster, policy="fifo", teams=red(30), now=NOW + 1)
    bench.database.close()
    reopen().database.backup(Path("backup.db"))
    cluster.add("spends", 8, team="red", time_limit=3 * HOUR)
    bench.settle()
    cluster.finish("spends")
    bench.settle(3 * HOUR).database.close()
    del cluster.jobs["spends"]
    if not keeps_copy:
        Path("state/recovery.db").unlink()
    shutil.copy("backup.db", "state/gpufleet.db")
    cluster.add("next", 8, team="red", time_limit=3 * HOUR)
    assert reopen().view("c/next").cause == cause
    release_budgets(bench.controller)
    assert bench.settle().view("c/next").phase is (Phase.WAITING if keeps_copy else Phase.RUNNING)
