"""Who is stopped by right of priority or quota, and how a fleet is divided between teams."""

from dataclasses import replace
from itertools import combinations, permutations
from random import Random

import pytest

from gpufleet import simulate
from gpufleet.model.events import Updated
from gpufleet.model.fleet import Queue
from gpufleet.model.reason import Cause
from gpufleet.model.units import GPU

from support.build import column, fleet_of, trace_of
from support.invariants import check_run
from support.world import Move, Start, Stop, World


@pytest.fixture(params=[("auto", {}), ("tiresias", {}), ("fifo", {"room": "outranked"})], ids=lambda each: each[0])
def world_of(request):
    policy, settings = request.param
    return lambda nodes, *teams: World(nodes=nodes, policy=policy, settings=settings, teams=teams)


def stopped(decisions):
    assert all(isinstance(each, Stop) for each in decisions)
    return {each.job for each in decisions}


def test_a_reclaim_stops_the_fewest_gpus_on_any_node(world_of):
    for first, second in permutations([("small", (2, "n1")), ("large", (8, "n0"))]):
        world = world_of([8, 2], Queue("a", quota=8 * GPU))
        world.running(dict([first, second]), team="b", checkpointable=True)
        world.submit("owed", gpus=2, team="a")
        assert world.step() == [Stop("small")]


@pytest.mark.parametrize("right", [{"team": "a"}, {"priority": 1}])
def test_no_smaller_set_of_a_nodes_jobs_would_have_done(world_of, right):
    random = Random(0)
    for _ in range(40):
        sizes = {f"j{n}": random.randint(1, 5) for n in range(5)}
        wanted = random.randint(1, 8)
        world = world_of([max(sum(sizes.values()), wanted)], Queue("a", quota=8 * GPU))
        world.running({name: (gpus, "n0") for name, gpus in sizes.items()}, team="b", checkpointable=True)
        world.submit("new", gpus=wanted, **{"team": "b"} | right)
        totals = [sum(some) for count in range(6) for some in combinations(sizes.values(), count)]
        needed = min(wanted, sum(sizes.values()))
        assert sum(map(sizes.get, stopped(world.step()))) == min(total for total in totals if total >= needed)


@pytest.mark.parametrize("step", [1, 1000, 10**8])
@pytest.mark.parametrize("low_jobs", [2, 8])
def test_any_number_of_the_lowest_priority_go_before_one_of_a_higher(world_of, step, low_jobs):
    world = world_of([8, 8, 8])
    world.running(middle=(8, "n0"), priority=2 * step, checkpointable=True)
    world.running(lower=(8, "n1"), priority=step, checkpointable=True)
    lowest = {f"low{n}": (8 // low_jobs, "n2") for n in range(low_jobs)}
    world.running(lowest, checkpointable=True)
    world.submit("high", gpus=8, priority=9 * step)
    assert stopped(world.step()) == set(lowest)
    assert world.step() == [Start("high", on="n2")]
    world.assert_settled()


def test_a_large_job_of_the_lowest_priority_goes_before_a_small_one_of_a_higher(world_of):
    world = world_of([8, 1])
    world.running(large=(8, "n0"), checkpointable=True)
    world.running(small=(1, "n1"), priority=1, checkpointable=True)
    world.submit("high", gpus=1, priority=2)
    assert world.step() == [Stop("large")]


def test_lower_priorities_go_before_a_job_that_is_only_outranked():
    world = World(nodes=[8, 8], policy="auto", clairvoyant=True)
    world.running(equal=(8, "n0"), priority=1, checkpointable=True)
    world.running(a=(4, "n1"), b=(4, "n1"), checkpointable=True)
    world.submit("short", gpus=8, priority=1, duration=10)
    assert stopped(world.step()) == {"a", "b"}


def test_a_job_of_a_higher_priority_is_still_moved_if_that_stops_nobody():
    world = World(nodes=[8, 8, 2], policy="auto")
    world.running(low=(8, "n0"), checkpointable=True)
    world.running(middle=(2, "n1"), priority=1, checkpointable=True)
    world.submit("high", gpus=8, workers=1, priority=2)
    assert world.step() == [Move("middle", to="n2")]


def test_at_its_limit_a_team_stops_the_least_of_its_own_lowest_priority(world_of):
    world = world_of([8, 8, 8], Queue("a", limit=12 * GPU))
    world.running(other=(8, "n2"), team="b", priority=-5, checkpointable=True)
    world.running(middle=(3, "n0"), team="a", priority=1, checkpointable=True)
    world.running(two=(2, "n0"), three=(3, "n0"), four=(4, "n1"), team="a", checkpointable=True)
    world.submit("urgent", gpus=3, team="a", priority=9)
    assert world.step() == [Stop("three")]
    assert [start.job for start in world.step()] == ["urgent"]
    assert world.cause("three") is Cause.TEAM_LIMIT
    world.assert_settled()


def test_at_its_limit_a_team_stops_jobs_that_also_make_room(world_of):
    world = world_of([4, 4], Queue("a", limit=8 * GPU))
    world.running({f"j{n}": (1, f"n{n % 2}") for n in range(8)}, team="a", checkpointable=True)
    world.submit("urgent", gpus=4, team="a", priority=9)
    assert len(world.step()) == 4
    assert [start.job for start in world.step()] == ["urgent"]
    world.assert_settled()


@pytest.mark.parametrize(("low", "gpus"), [({"priority": 9}, 4), ({"checkpointable": False}, 4), ({}, 8)])
def test_at_its_limit_a_team_stops_nobody_in_vain(world_of, low, gpus):
    world = world_of([8, 8], Queue("a", limit=8 * GPU))
    world.running(low=(4, "n0"), **{"team": "a", "checkpointable": True} | low)
    world.running(fixed=(4, "n0"), team="a")
    world.submit("urgent", gpus=gpus, team="a", priority=9)
    assert world.step() == []
    assert world.cause("urgent") is Cause.TEAM_LIMIT


def test_a_quota_is_reclaimed_under_a_parents_limit(world_of):
    children = [Queue(name, quota=4 * GPU, parent="lab") for name in "ab"]
    world = world_of([8, 8], Queue("lab", limit=8 * GPU), *children)
    world.running(b0=(4, "n0"), b1=(4, "n0"), team="b", checkpointable=True)
    world.submit("owed", gpus=4, team="a")
    world.submit("more", gpus=4, team="a", priority=-1)
    assert len(stopped(world.step())) == 1
    assert [start.job for start in world.step()] == ["owed"]
    world.assert_settled()


def test_a_limit_is_freed_in_one_cluster_for_a_job_in_another():
    fleet = fleet_of({"east": [8], "west": [8]}, [Queue("a", limit=8 * GPU)])
    idle = ("idle", 0, 9000, 8, {"cluster": "east", "team": "a", "priority": 0})
    urgent = ("urgent", 100, 600, 8, {"cluster": "west", "team": "a", "priority": 1})
    run = simulate(trace_of([idle, urgent]), fleet, routing="home", checkpointable="all")
    check_run(run)
    assert column(run, "delay") == {"idle": 660, "urgent": 0}


def test_a_job_that_only_yields_to_priority_is_never_moved_or_outranked():
    world = World(nodes=[8, 2], policy="auto", clairvoyant=True)
    world.running(plain=(2, "n0"), yields_to_priority=True)
    world.submit("short", gpus=8, workers=1, duration=10)
    assert world.step() == []
    world.submit("high", gpus=8, workers=1, priority=1, has_priority_class=True)
    assert Stop("plain") in world.step()


@pytest.mark.parametrize("policy", ["fifo", "greedy", "mcg", "auto"])
@pytest.mark.parametrize(
    ("weights", "gpus", "shares"),
    [([1, 1], 8, [4, 4]), ([1, 1], 64, [32, 32]), ([1, 3], 16, [4, 12]), ([1, 1, 2], 32, [8, 8, 16])],
)
@pytest.mark.parametrize("used_before", [0, 600])
def test_gpus_that_come_free_at_once_are_divided_by_weight(policy, weights, gpus, shares, used_before):
    teams = [Queue(f"t{n}", weight=weight) for n, weight in enumerate(weights)]
    jobs = [("earlier", 0, used_before, 1, {"team": "t0"})]
    jobs += [(f"{team.name}-{n}", 1000, 9000, 1, {"team": team.name}) for team in teams for n in range(gpus)]
    run = simulate(trace_of(jobs), fleet_of([8] * (gpus // 8), teams), policy, settings={"share": "recent-use"})
    first = run.jobs.filter(start_time=1000)["team"].to_list()
    assert [first.count(team.name) for team in teams] == shares


@pytest.mark.parametrize("arrives", [100, 5000])
@pytest.mark.parametrize("small", [1, 2, 4])
def test_a_job_that_was_stopped_to_spare_a_larger_one_does_not_stop_that_in_turn(small, arrives):
    jobs = [("small", 0, 90_000, small, {"team": "b"}), ("large", 10, 90_000, 8, {"team": "b"})]
    trace = trace_of([*jobs, ("owed", arrives, 3000, small, {"team": "a"})])
    run = simulate(trace, fleet_of([8, small], [Queue("a", quota=8 * GPU)]), checkpointable="all")
    assert column(run, "restarts") == {"small": 1, "large": 0, "owed": 0}


@pytest.mark.parametrize("right", [{"team": "a"}, {"priority": 1}])
@pytest.mark.parametrize("arrives", [100, 40_000])
def test_one_stop_by_right_starts_no_chain_of_stops_by_rank(right, arrives):
    jobs = [(f"b{n}", n, 90_000, gpus, {"team": "b", "priority": 0}) for n, gpus in enumerate([4, 2, 2])]
    trace = trace_of([*jobs, ("new", arrives, 30_000, 2, {"team": "b", "priority": 0} | right)])
    run = simulate(trace, fleet_of([8], [Queue("a", quota=8 * GPU)]), checkpointable="all")
    assert run.stops["time"].to_list() == [arrives]


def test_a_priority_that_is_lowered_later_counts_under_a_limit(world_of):
    world = world_of([8, 8], Queue("a", limit=8 * GPU))
    world.running(idle=(8, "n0"), team="a", checkpointable=True)
    world.scheduler.step(world.now, [Updated(replace(world.state.entries["idle"].job, priority=-1))])
    world.submit("plain", gpus=8, team="a")
    assert world.step() == [Stop("idle")]
