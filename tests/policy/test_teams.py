"""Priorities, quotas and fair share."""

import pytest

from gpufleet import simulate
from gpufleet.model.fleet import Queue
from gpufleet.model.reason import Cause
from gpufleet.model.units import DAY, GPU

from support.build import column, fleet_of, trace_of
from support.world import Reject, Start, Stop, World

HALVES = [Queue("red", quota=8 * GPU), Queue("blue", quota=8 * GPU)]
STOPPING = [("auto", {}), ("tiresias", {}), ("fifo", {"room": "outranked"})]


@pytest.mark.parametrize("policy", ["fifo", "sjf", "easy", "mcg", "auto"])
def test_a_higher_priority_goes_first(policy):
    world = World(nodes=[8], policy=policy)
    world.submit("low", gpus=8, duration=1)
    world.submit("high", gpus=8, priority=5)
    assert world.step() == [Start("high", on="n0")]


@pytest.mark.parametrize("policy", ["fifo", "mcg"])
def test_a_higher_priority_goes_first_even_if_another_job_fits_better(policy):
    world = World(nodes=[8], policy=policy)
    world.submit("low", gpus=8)
    world.submit("high", gpus=3, priority=5)
    assert world.step() == [Start("high", on="n0")]


@pytest.mark.parametrize(("policy", "settings"), STOPPING)
def test_the_lowest_priority_is_stopped_first(policy, settings):
    world = World(nodes=[8, 8], policy=policy, settings=settings)
    world.running(middling=(8, "n0"), priority=1, checkpointable=True)
    world.running(lowest=(8, "n1"), priority=0, checkpointable=True)
    world.submit("high", gpus=8, priority=2)
    assert world.step() == [Stop("lowest")]


@pytest.mark.parametrize(("policy", "settings"), STOPPING)
def test_idle_gpus_are_borrowed_and_reclaimed_but_only_down_to_the_quota(policy, settings):
    world = World(nodes=[8, 8], policy=policy, settings=settings, teams=HALVES, clairvoyant=True)
    for name in ("red0", "red1"):
        world.submit(name, gpus=8, team="red", priority=9, checkpointable=True)
    assert len(world.step()) == 2
    for name in ("blue0", "blue1"):
        world.submit(name, gpus=8, team="blue", checkpointable=True)
    assert world.step(after=600) == [Stop("red0")]
    assert world.step() == [Start("blue0", on="n0")]
    world.assert_settled()


@pytest.mark.parametrize(("policy", "settings"), STOPPING)
def test_no_priority_takes_a_team_below_its_quota(policy, settings):
    world = World(nodes=[8, 8], policy=policy, settings=settings, teams=HALVES)
    world.running(a=(8, "n0"), b=(8, "n1"), team="red", checkpointable=True)
    world.submit("greedy", gpus=16, team="blue", priority=9)
    assert world.step() == []


@pytest.mark.parametrize("policy", ["fifo", "greedy", "mcg", "auto"])
def test_a_team_within_its_quota_goes_before_a_borrower(policy):
    world = World(nodes=[8, 8], policy=policy, teams=HALVES)
    for name in ("red0", "red1", "blue0"):
        world.submit(name, gpus=8, team=name[:-1])
    assert [start.job for start in world.step()] == ["red0", "blue0"]


@pytest.mark.parametrize("policy", ["fifo", "mcg", "auto"])
def test_a_team_at_its_limit_waits_and_holds_up_nobody(policy):
    world = World(nodes=[8, 8], policy=policy, teams=[Queue("red", limit=4 * GPU)])
    world.running(a=(4, "n0"), team="red")
    world.submit("never", gpus=5, team="red")
    world.submit("more", gpus=1, team="red")
    world.submit("other", gpus=8, team="blue")
    refusal = Reject("never", "can never fit: it needs 5 GPUs, and team red may hold at most 4")
    assert world.step() == [refusal, Start("other", on="n1")]
    assert world.cause("more") is Cause.TEAM_LIMIT
    world.finish("a")
    assert world.step() == [Start("more", on="n0")]


def test_what_a_team_gives_back_in_one_cluster_starts_its_job_in_another():
    fleet = fleet_of({"east": [8], "west": [8]}, [Queue("red", limit=8 * GPU)])
    trace = trace_of([(name, 0, 100, 8, {"cluster": name, "team": "red"}) for name in ("east", "west")])
    assert column(simulate(trace, fleet, "fifo", routing="home"), "start_time") == {"east": 0, "west": 100}


@pytest.mark.parametrize("policy", ["fifo", "mcg", "auto"])
def test_fair_share_divides_a_busy_fleet_by_weight(policy):
    jobs = [(f"{team}{i}", 0, 1800, 1, {"team": team}) for team in ("red", "blue") for i in range(1200)]
    fleet = fleet_of([8], [Queue("red", weight=1), Queue("blue", weight=3)])
    run = simulate(trace_of(jobs), fleet, policy, settings={"share": "recent-use"})
    early = run.jobs.filter(run.jobs["start_time"] < 3 * DAY)
    assert (early["team"] == "blue").mean() == pytest.approx(0.75, abs=0.05)
