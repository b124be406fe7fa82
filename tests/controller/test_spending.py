"""The spending cap in the service, where stops take time and the service can be down."""

import pytest

from gpufleet.backends.base import Phase
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.units import DAY, HOUR

from support.live import Bench, Memory

HOURLY = 20.0  # for the 8 GPUs that every job here asks for


def renting(cap, policy="no-wait", **job):
    """A full cluster, and a job that can start only in its cloud."""
    cluster = Memory("c", [8], clouds=["sky"])
    cluster.add("theirs", 8, on="n0", managed=False)
    cluster.add("job", 8, **job)
    bench = Bench(cluster, policy=policy, clouds=(Cloud("sky", 2.5),), cap=SpendingCap(cap, 30 * DAY), now=30 * DAY)
    return cluster, bench.settle()


def run_until_stopped(cluster, bench):
    for _ in range(round(10 * HOUR / 10)):
        if cluster.jobs["job"].phase is not Phase.RUNNING:
            return
        bench.settle(10, rounds=3)
    pytest.fail("the job was never stopped")


def test_a_stop_that_uses_all_its_grace_time_stays_under_the_cap():
    cluster, bench = renting(70, checkpointable=True, grace=0.9 * HOUR)
    cluster.prompt = False
    run_until_stopped(cluster, bench)
    bench.settle(0.9 * HOUR)
    cluster.let_go("job")
    assert 70 - HOURLY < bench.settle().view("c/job").cost <= 70


def test_a_rented_job_has_a_deadline_that_is_paid_for_and_moves_with_its_lease():
    cluster, bench = renting(70, checkpointable=True, grace=60)
    start, first = bench.now, cluster.jobs["job"].deadline
    assert first == start + HOUR + 60 + 30
    bench.settle(HOUR)
    assert cluster.jobs["job"].deadline == first + HOUR
    assert cluster.jobs["job"].starts == 1


def test_a_job_that_met_its_deadline_while_the_service_was_down_is_billed_until_then_and_runs_again():
    cluster, bench = renting(70, checkpointable=True)
    paid = (cluster.jobs["job"].deadline - bench.now) * HOURLY / HOUR
    cluster.let_go("job")
    bench.now += 5 * HOUR
    bench.restart()
    assert bench.settle().view("c/job").cost == pytest.approx(paid)
    assert (cluster.where("job"), cluster.jobs["job"].starts) == ("sky", 2)


def test_a_restart_of_the_service_keeps_a_renewed_lease():
    cluster, bench = renting(45, checkpointable=True)
    deadline = bench.settle(HOUR) and cluster.jobs["job"].deadline
    bench.restart()
    bench.settle(60)
    assert (cluster.jobs["job"].deadline, cluster.jobs["job"].starts) == (deadline, 1)


def test_a_job_whose_deadline_cannot_be_extended_is_stopped_in_time_and_runs_again():
    cluster, bench = renting(70, checkpointable=True)
    cluster.refuses["extend", "job"] = ""
    first = cluster.jobs["job"].deadline
    bench.settle(HOUR, rounds=16)
    assert bench.now < first < cluster.jobs["job"].deadline
    assert cluster.jobs["job"].starts == 2


@pytest.mark.parametrize(("time_limit", "where"), [(None, ""), (4 * HOUR, ""), (2 * HOUR, "sky")])
def test_a_job_that_cannot_restart_rents_only_if_it_can_be_paid_for_to_its_end(time_limit, where):
    cluster, _ = renting(70, restartable=False, time_limit=time_limit)
    assert cluster.where("job") == where


def test_no_policy_calls_back_a_job_that_cannot_restart():
    cluster, bench = renting(70, policy="star-wait", restartable=False, time_limit=2 * HOUR)
    bench.settle(900).settle(HOUR)
    assert ("stop", "job") not in cluster.calls
    assert cluster.where("job") == "sky"


def test_a_lease_is_still_renewed_after_a_restart_of_the_service():
    cluster, bench = renting(70, checkpointable=True)
    first = cluster.jobs["job"].deadline
    bench.restart().settle().settle(HOUR)
    assert cluster.jobs["job"].deadline == first + HOUR


@pytest.mark.parametrize("restarts", [False, True])
def test_an_end_that_is_reported_late_is_charged_against_the_cap_as_it_is_billed(restarts):
    cluster, bench = renting(70, checkpointable=True)
    cluster.finish("job", bench.now + HOUR / 4)
    (bench.restart() if restarts else bench).settle(HOUR / 2)
    accounts = bench.state.ledger.accounts
    assert bench.view("c/job").cost == bench.controller.store.spent["sky"] == HOURLY / 4
    assert (accounts.charged_at(bench.now), accounts.rented["sky"]) == (pytest.approx(HOURLY / 4), 0)
