from collections import Counter

import pytest

from gpufleet import simulate
from gpufleet.model.job import Request
from gpufleet.model.units import CPU, DAY, GPU, HOUR

from support.build import column, fleet_of, trace_of
from support.world import Move, Start, Stop, World


def test_a_users_short_jobs_go_before_anothers_long_ones_with_no_duration_known():
    past = [
        (f"{user}{i}", i, length, 0, {"user": user})
        for user, length in (("slow", 9000), ("quick", 30))
        for i in range(9)
    ]
    now = [
        ("busy", 10_000, 100, 8),
        ("slow", 10_001, 50, 8, {"user": "slow"}),
        ("quick", 10_002, 50, 8, {"user": "quick"}),
    ]
    starts = column(simulate(trace_of(past + now), fleet_of([8]), "auto"), "start_time")
    assert (starts["quick"], starts["slow"]) == (10_100, 10_150)


def test_a_long_job_ages_past_an_endless_stream_of_short_ones():
    stream = [(f"s{i}", i * 590, 600, 8) for i in range(700)]
    trace = trace_of([*stream, ("long", 1, 5 * HOUR, 8)])
    never = {"order.ceiling": 1, "order.late": 1e12}
    aged, ageless = (simulate(trace, fleet_of([8]), clairvoyant=True, settings=s) for s in ({}, never))
    assert column(aged, "delay")["long"] < 3 * DAY < 4 * DAY < column(ageless, "delay")["long"]


@pytest.mark.parametrize(("duration", "node"), [(2 * DAY, "n1"), (60, "n0")])
def test_a_long_job_joins_other_long_jobs_and_a_short_one_does_not(duration, node):
    world = World(nodes=[8, 8], policy="auto", clairvoyant=True)
    world.running(brief=(4, "n0"), duration=HOUR)
    world.running(lasting=(4, "n1"), duration=2 * DAY)
    world.submit("new", gpus=2, duration=duration)
    assert world.step() == [Start("new", on=node)]


def test_small_jobs_keep_off_the_only_cluster_that_fits_large_gangs():
    world = World(nodes={"large": [8] * 4, "small": [8]}, policy="auto")
    world.scheduler.fix_demand(Counter([Request.simple(GPU)] * 9 + [Request.simple(32 * GPU)]))
    world.running(a=(7, "large0"))
    world.submit("one", gpus=1)
    world.submit("tied", gpus=1, clusters=["large"])
    assert world.step() == [Start("one", on="small0"), Start("tied", on="large0")]


def test_cpus_are_not_taken_from_gpus_that_would_be_stranded():
    world = World(nodes=[8, 8], policy="auto", cpus=64 * CPU)
    world.scheduler.fix_demand(Counter([Request.simple(GPU, 8 * CPU)]))
    world.running(lean=(6, "n1"), cpus=6)
    world.submit("cpu-only", gpus=0, cpus=40)
    assert world.step() == [Start("cpu-only", on="n1")]


def test_a_share_goes_where_what_remains_can_still_be_filled():
    world = World(nodes=[1, 1], policy="auto")
    world.scheduler.fix_demand(Counter([Request.simple(300), Request.simple(400)]))
    world.running(a=(0.5, "n0"), b=(0.3, "n1"))
    world.submit("new", gpus=0.3)
    assert world.step() == [Start("new", on="n1")]  # leaving 0.4, where the tighter GPU would leave a useless 0.2


@pytest.mark.parametrize(("left", "moves"), [(HOUR, True), (90, False)])
def test_a_job_is_moved_only_if_the_wait_saved_exceeds_the_cost(left, moves):
    world = World(nodes=[8, 8], policy="auto", clairvoyant=True)
    world.running(a=(6, "n0"), b=(2, "n1"), checkpointable=True, duration=600 + left)
    world.submit("big", gpus=8)
    assert world.step() == [Move("b", to="n0")] * moves


@pytest.mark.parametrize(("duration", "stops"), [(60, True), (20 * HOUR, False)])
def test_a_job_is_stopped_only_for_one_with_far_less_work_left(duration, stops):
    world = World(nodes=[8], policy="auto", clairvoyant=True)
    world.running(a=(8, "n0"), checkpointable=True, duration=DAY)
    world.submit("new", gpus=8, duration=duration)
    assert world.step() == [Stop("a")] * stops


def interrupted(settings):
    trace = trace_of([("long", 0, 9 * DAY, 8), *((f"s{i}", 1000 + i * 300, 100, 8) for i in range(30))])
    run = simulate(trace, fleet_of([8]), checkpointable="all", clairvoyant=True, settings=settings)
    return run.allocations.filter(job_id="long")


def test_a_job_is_restarted_at_most_so_many_times():
    assert len(interrupted({"room.max_restarts": 3})) == 4


def test_a_job_that_may_no_longer_be_stopped_can_still_be_moved_off_its_node():
    assert len(interrupted({"room.stop_until": 2})) == 3
    jobs = [("a", 0, 9000, 6), ("gone", 0, 100, 2), ("b", 1, 9000, 2), ("big", 200, 9000, 8)]
    for limit, restarts in ("room.stop_until", 1), ("room.max_restarts", 0):
        settings = {"place": "tightest", limit: 0}
        run = simulate(trace_of(jobs), fleet_of([8, 8]), checkpointable="all", settings=settings)
        assert run.summary["restarts"] == restarts


def test_a_restarted_job_is_left_to_rest():
    stays = interrupted({"room.rest": 1000}).slice(1)
    assert len(stays) > 3
    assert (stays["end_time"] - stays["start_time"]).min() >= 1000


def test_only_so_many_jobs_are_being_stopped_at_once():
    world = World(nodes=[8] * 4, policy="auto", clairvoyant=True, slow_exits=True, settings={"room.max_at_once": 2})
    world.running({f"old{i}": (8, f"n{i}") for i in range(4)}, checkpointable=True)
    for number in range(4):
        world.submit(f"new{number}", gpus=8, duration=600)
    assert world.step() == [Stop("old0"), Stop("old1")]
    world.exit("old0", "old1")
    assert world.step(after=5) == [Start("new0", on="n0"), Start("new1", on="n1"), Stop("old2"), Stop("old3")]
