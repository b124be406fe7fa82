import random

import pytest

from gpufleet.backends.base import Submission
from gpufleet.controller.clusters.admission import specs_of
from gpufleet.controller.status.dry_run import DryRun
from gpufleet.controller.status.jobs import explain
from gpufleet.model.units import HOUR

from support.live import Bench, Memory


def told(bench, job):
    return explain(bench.controller, bench.controller.records[job]).job


def range_of(view):
    return view.expected_start_earliest, view.expected_start, view.expected_start_latest


def ranges(bench):
    found = bench.controller.starts.ranges(bench.controller.records, bench.now)
    return {job: [time - bench.now for time in each] for job, each in found.items()}


def test_a_restart_forgets_neither_the_cancelled_jobs_nor_the_running_ones():
    cluster = Memory("a", [8])
    bench = Bench(cluster).settle()
    for name in ("first", "second", "running"):
        cluster.add(name, 8, time=bench.now, user="ada")
        bench.settle().settle(40 * HOUR)
        if name != "running":
            cluster.cancel(name)
            bench.settle()
    for name in ("next", "last"):
        cluster.add(name, 8, time=bench.now, user="ada")
    before = ranges(bench.settle().settle(30 * HOUR))
    assert before["a/last"][1] > 24 * HOUR
    assert ranges(bench.restart().settle()) == {job: pytest.approx(each) for job, each in before.items()}


@pytest.mark.parametrize("policy", ["fifo", "greedy"])
def test_a_restart_changes_no_range_and_keeps_what_the_waits_have_taught(policy):
    draw, cluster = random.Random(1), Memory("a", [8, 8])
    bench = Bench(cluster, policy=policy).settle()
    for step in range(40):
        for number in range(draw.choice([1, 1, 3])):
            cluster.add(f"j{step}-{number}", draw.choice([1, 4, 8]), time=bench.now, user=draw.choice("ab"))
        bench.settle(rounds=3).settle(draw.expovariate(1 / HOUR), rounds=1)
        if running := [name for name, job in cluster.jobs.items() if job.tasks]:
            draw.choice([cluster.finish, cluster.finish, cluster.cancel])(draw.choice(running))
        bench.settle(rounds=3)
    before, learned = ranges(bench), bench.controller.starts.save()
    assert len(before) > 5
    assert sum(outcome[1] is True for *_, outcome in learned) > 10
    assert ranges(bench.restart().settle()) == {job: pytest.approx(each) for job, each in before.items()}
    assert bench.controller.starts.save() == learned


def test_a_job_names_the_drained_node_that_it_waits_for_and_a_dry_run_says_the_same():
    cluster = Memory("a", [8, 8])
    cluster.add("busy", 8, on="n0")
    bench = Bench(cluster).settle()
    bench.loop.drain("a", "n1", True)
    bench.settle(HOUR)
    submission = Submission("ada", "memory", {"gpus": 4})
    record = bench.loop.new_record(submission, specs_of(submission, bench.workers), "dry-run")
    trial = DryRun(bench.controller, record).explain().job
    small, large = bench.submit(4), bench.submit(16)
    assert told(bench, small).reason.endswith("; it waits for a closed node: n1 of a (drained)")
    assert bench.now <= range_of(told(bench, small))[0] < range_of(told(bench, small))[2]
    assert (trial.reason, range_of(trial)) == (told(bench, small).reason, range_of(told(bench, small)))
    assert "n1 of a (drained)" in told(bench, large).reason
    assert range_of(told(bench, large)) == (None, None, None)
    bench.loop.drain("a", "n1", False)
    assert "drained" not in told(bench.settle(), large).reason
    assert told(bench, large).expected_start > bench.now


def test_under_auto_like_jobs_keep_their_order_and_ranges_however_late_each_was_seen():
    cluster = Memory("a", [8])
    cluster.add("busy", 8, on="n0")
    bench = Bench(cluster).settle()
    for name, lag in ("first", 0.01), ("second", 0.5), ("third", 0.2):
        cluster.add(name, 8, time=bench.now)
        bench.settle(lag)
    before = ranges(bench)
    assert sorted(before, key=lambda job: before[job][1]) == ["a/first", "a/second", "a/third"]
    assert ranges(bench.restart().settle()) == {job: pytest.approx(each) for job, each in before.items()}


def test_on_a_new_service_no_range_ends_after_the_time_limits_of_the_jobs_ahead():
    cluster = Memory("a", [8])
    bench = Bench(cluster).settle()
    for name in ("running", "first", "second"):
        cluster.add(name, 8, time=bench.now, time_limit=HOUR)
        bench.settle()
    for minutes_left in (45, 30, 15):
        found = ranges(bench.settle(HOUR / 4))
        assert found["a/first"][2] == pytest.approx(60 * minutes_left)
        assert found["a/second"][2] == pytest.approx(60 * minutes_left + HOUR)
        assert all(earliest < latest for earliest, _, latest in found.values())
