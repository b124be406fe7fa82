"""Reported saves, from the cluster to the scheduler and the disk."""

from dataclasses import replace

import pytest

from gpufleet.backends.base import Phase

from support.live import Bench, Memory

PERIODIC = {"checkpointable": True, "periodic": True}


class Reporting(Memory):
    saved = None

    def poll(self):
        report = super().poll()
        return replace(report, jobs={name: replace(job, saved=self.saved) for name, job in report.jobs.items()})


def outranked(age=10_000, **settings):
    """Under `tiresias` any new job outranks one that has run for a while."""
    cluster = Reporting("a", [8])
    cluster.add("long", 8, **PERIODIC, **settings)
    bench = Bench(cluster, policy="tiresias").settle().settle(age)
    cluster.add("new", 8, time=bench.now)
    return cluster, bench.settle()


def stops(cluster):
    return [job for verb, job in cluster.calls if verb == "stop"]


def test_a_job_is_stopped_only_once_it_has_saved_and_keeps_what_it_saved():
    cluster, bench = outranked(max_lost_work=60)
    bench.settle(5000)
    assert stops(cluster) == []
    cluster.saved = bench.now - 20
    bench.settle()
    assert (stops(cluster), cluster.where("new")) == (["long"], "n0")
    assert bench.view("a/long").lost_seconds == 20
    assert bench.state.entries["a/long"].progress == 15_000 - 20
    assert bench.restart().settle().view("a/long").lost_seconds == 20


@pytest.mark.parametrize(("agreed", "ago"), [({}, 1801), ({"max_lost_work": 60}, 61), ({}, 10_001), ({}, -3600)])
def test_a_report_that_is_too_old_or_from_the_future_allows_no_stop(agreed, ago):
    cluster, bench = outranked(**agreed)
    cluster.saved = bench.now - ago
    bench.settle().restart().settle(3600)
    assert stops(cluster) == []


def test_a_clock_that_is_a_little_ahead_does_not_keep_a_save_fresh():
    cluster = Reporting("a", [8])
    cluster.add("long", 8, **PERIODIC)
    bench = Bench(cluster).settle().settle(100)
    heard, cluster.saved = bench.now, bench.now + 30
    assert bench.settle().settle(20).restart().settle(20).view("a/long").saved_at == heard


def test_a_save_outlasts_a_restart_of_the_service():
    cluster = Reporting("a", [8])
    cluster.add("long", 8, max_lost_work=60, **PERIODIC)
    bench = Bench(cluster, policy="tiresias").settle().settle(10_000)
    cluster.saved = saved = bench.now
    bench.settle()
    cluster.saved = None
    assert bench.restart().settle(30).view("a/long").saved_at == saved
    cluster.add("new", 8, time=bench.now)
    bench.settle()
    assert (stops(cluster), bench.view("a/long").lost_seconds) == (["long"], 30)


def test_a_stop_that_is_held_up_for_too_long_is_called_off():
    cluster, bench = outranked(max_lost_work=60)

    def slow_check(verb, job):
        bench.now += 100 * (verb == "check")

    cluster.before, cluster.saved = slow_check, bench.now
    bench.settle()
    assert ("check", "long") in cluster.calls
    assert stops(cluster) == []
    assert [bench.view(job).phase for job in ("a/long", "a/new")] == [Phase.RUNNING, Phase.WAITING]


def test_a_priority_needs_no_report_and_the_job_then_keeps_nothing():
    cluster, bench = outranked(max_lost_work=60)
    cluster.add("urgent", 8, time=bench.now, priority=1)
    bench.settle()
    assert cluster.where("urgent") == "n0"
    assert (bench.view("a/long").lost_seconds, bench.state.entries["a/long"].progress) == (10_000, 0)


def test_the_expected_start_is_the_victims_next_save():
    cluster = Reporting("a", [8])
    cluster.add("long", 8, time_limit=10**6, **PERIODIC)
    bench = Bench(cluster).settle().settle(5000)
    cluster.saved = saved = bench.now
    bench.settle().settle(1700)
    cluster.add("urgent", 8, time=bench.now, priority=1)
    assert bench.settle().view("a/urgent").cause == "next-save"
    assert bench.controller.starts.ranges(["a/urgent"], bench.now)["a/urgent"].likeliest == pytest.approx(saved + 1800)
