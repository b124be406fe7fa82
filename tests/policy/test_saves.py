"""Stops and moves of jobs that save only at intervals."""

from random import Random

import pytest

from gpufleet import simulate
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fleet import Queue
from gpufleet.model.reason import Cause
from gpufleet.model.units import DAY, GPU, HOUR

from support.build import PROFILES, column, fleet_of, trace_of
from support.invariants import check_run
from support.world import Move, Stop, World

PERIODIC = {"checkpointable": True, "periodic": True}
REPORTING = PERIODIC | {"reports_saves": True}
RIGHTS = [{"priority": 1}, {"team": "owed"}]


def replay(jobs, nodes=(8,), policy="auto", fleet=None, **options):
    fleet = fleet_of(list(nodes), [Queue("owed", quota=8 * GPU)], **fleet or {})
    run = simulate(trace_of(jobs), fleet, policy, **{"checkpointable": "periodic", "clairvoyant": True} | options)
    check_run(run)
    return run


@pytest.mark.parametrize(("arrival", "start", "lost"), [(1830, 1830, 30), (2700, 3600, 0), (3590, 3600, 0)])
def test_a_short_job_waits_for_the_next_save_unless_there_has_just_been_one(arrival, start, lost):
    run = replay([("long", 0, DAY, 8), ("short", arrival, 100, 8)])
    assert column(run, "start_time")["short"] == start
    assert column(run, "lost_seconds")["long"] == lost
    assert ("next-save" in run.reasons["cause"]) == (start > arrival)


def test_nobody_is_stopped_who_ends_before_its_next_save():
    assert replay([("long", 0, 3500, 8), ("short", 2500, 100, 8)]).summary["restarts"] == 0


def test_several_victims_are_stopped_when_they_lose_least_together():
    run = replay([("a", 0, DAY, 4), ("b", 40, DAY, 4), ("short", 2500, 100, 8)])
    assert column(run, "lost_seconds") == {"a": 40, "b": 0, "short": 0}


@pytest.mark.parametrize("right", [*RIGHTS, {}])
@pytest.mark.parametrize(("fresh", "stale"), [("n0", "n1"), ("n1", "n0")])
def test_the_job_that_has_just_saved_is_the_victim(right, fresh, stale):
    world = World(nodes=[8, 8], policy="auto", clairvoyant=True, teams=[Queue("owed", quota=8 * GPU)])
    world.running(fresh=(8, fresh), for_seconds=1810, **PERIODIC)
    world.running(stale=(8, stale), for_seconds=2700, **PERIODIC)
    world.submit("new", gpus=8, duration=100, **right)
    assert world.step() == [Stop("fresh")]


@pytest.mark.parametrize("right", RIGHTS)
@pytest.mark.parametrize(("arrival", "start", "lost"), [(2700, 2700, 900), (3500, 3600, 0)])
def test_a_right_waits_only_for_a_save_that_is_near(right, arrival, start, lost):
    run = replay([("long", 0, DAY, 8, {"team": "other", "priority": 0}), ("urgent", arrival, DAY, 8, right)])
    assert column(run, "start_time")["urgent"] == start
    assert column(run, "lost_seconds")["long"] == lost


def test_a_move_waits_for_a_save_too():
    world = World(nodes=[8, 8], policy="auto")
    world.running(fixed=(6, "n0"))
    world.running(mover=(2, "n1"), for_seconds=1500, duration=9 * DAY, **PERIODIC)
    world.submit("big", gpus=8)
    assert world.step() == []
    assert world.cause("big") is Cause.NEXT_SAVE
    assert world.step(after=300) == [Move("mover", to="n0")]


@pytest.mark.parametrize("policy", ["auto", "srtf", "tiresias"])
def test_a_job_loses_no_more_than_it_agreed_to_however_late_its_report(policy):
    world = World(nodes=[8], policy=policy, clairvoyant=True)
    world.running(long=(8, "n0"), for_seconds=1000, duration=9 * DAY, max_lost_work=60, **REPORTING)
    world.submit("short", gpus=8, duration=100)
    assert [world.step(after=600) for _ in range(6)] == [[]] * 6
    world.save("long", ago=61)
    assert world.step() == []
    world.save("long", ago=5)
    assert world.step() == [Stop("long")]


def test_a_right_does_not_wait_for_a_report_that_never_comes():
    world = World(nodes=[8], policy="auto")
    world.running(long=(8, "n0"), for_seconds=1700, max_lost_work=60, **REPORTING)
    world.submit("urgent", gpus=8, priority=1)
    steps = [world.step(after=10 * bool(n)) for n in range(31)]
    assert steps[:11] == [[]] * 11
    assert [Stop("long")] in steps


@pytest.mark.parametrize(("ago", "moves"), [(10, 1), (100, 0)])
def test_defragmentation_keeps_to_what_a_job_agreed_to(ago, moves):
    world = World(nodes=[8, 8], policy="defrags", clairvoyant=True)
    world.running(a=(2, "n0"), b=(2, "n1"), for_seconds=ago, max_lost_work=60, **REPORTING)
    world.running(ending=(2, "n0"))
    world.finish("ending")
    assert len(world.step()) == moves


def test_a_rented_job_comes_home_when_it_has_saved():
    jobs = [("busy", 0, 3000, 8), ("long", 0, 9 * HOUR, 4)]
    run = replay(jobs, fleet={"clouds": [Cloud("cloud", 2.0)]}, delay_budget=0.01, settings={"order": "arrival"})
    (rented, _, left), (home, _, _) = run.allocations.filter(job_id="long")["cluster", "start_time", "end_time"].rows()
    assert (rented, home, column(run, "lost_seconds")["long"]) == ("cloud", "n", 0)
    assert 3000 < left < 3000 + 1800


@pytest.mark.parametrize("interval", [700, 1800, 5000])
def test_a_lease_ends_with_a_save(interval):
    fleet = {"clouds": [Cloud("cloud", 2.0, startup_time=77)], "cap": SpendingCap(30, DAY)}
    jobs = [("busy", 0, 10 * HOUR, 8), ("long", 0, 5 * HOUR, 4)]
    run = replay(jobs, policy="no-wait", fleet=fleet, checkpoint_interval=interval)
    assert run.stops.select("cause", "lost_seconds").rows() == [("lease-ended", 0)]
    assert 15 < run.summary["cloud_cost"] <= 30


@pytest.mark.parametrize(("left", "restarts"), [(200_000, 1), (6000, 0)])
def test_a_job_leaves_a_shared_gpu_only_if_that_gains_more_than_it_loses(left, restarts):
    shared = {"profile": "flat"}
    jobs = [("other", 0, 1500, 1, {"profile": ""}), ("a", 0, left, 1, shared), ("b", 0, left, 1, shared)]
    settings = {"order": "arrival", "room": "none", "split.eagerness": 1000}
    run = replay(jobs, nodes=[2], profiles=PROFILES, settings=settings)
    assert run.summary["restarts"] == restarts
    assert replay(jobs, nodes=[2], profiles=PROFILES, settings=settings, checkpointable="all").summary["restarts"] == 1


@pytest.mark.parametrize("policy", ["auto", "tiresias", "srtf"])
@pytest.mark.parametrize("seed", range(3))
def test_every_job_finishes_among_priorities_limits_failures_and_all_kinds_of_saves(policy, seed):
    random = Random(seed)
    teams = [Queue("lab", limit=16 * GPU), Queue("c", quota=4 * GPU, limit=10 * GPU)]
    teams += [Queue("a", quota=8 * GPU, limit=12 * GPU, parent="lab"), Queue("b", quota=4 * GPU, parent="lab")]
    choices = {
        "team": "abcd",
        "priority": [0, 0, 1, 5],
        "checkpointable": ["true", "periodic", "periodic", "false"],
        "checkpoint_interval": [300, 1800, 5000],
    }
    jobs = [
        (
            f"j{n}",
            random.randrange(20_000),
            random.choice([50, 700, 4000, 30_000]),
            random.choice([0.5, 1, 2, 3, 4, 8]),
            {name: random.choice(values) for name, values in choices.items()},
        )
        for n in range(60)
    ]
    run = simulate(trace_of(jobs), fleet_of({"east": [8, 8], "west": [8, 4]}, teams), policy, node_mtbf=40_000)
    check_run(run)
    assert run.summary["jobs"]["finished"] == 60
    assert {"priority", "node-failed"} <= set(run.stops["cause"])
