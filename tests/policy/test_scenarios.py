"""Situations in which other schedulers failed their users."""

import random

import pytest

from gpufleet import simulate
from gpufleet.model.fleet import Queue
from gpufleet.model.reason import Cause
from gpufleet.model.units import CPU, DAY, GPU, HOUR
from gpufleet.policy.presets import PRESETS

from support.build import column, fleet_of, trace_of
from support.invariants import check_run
from support.world import Move, Reject, Start, Stop, World

STOPPING = ["auto", "srtf", "tiresias"]


def test_moves_the_fewest_jobs_that_free_a_node():
    world = World(nodes=[8, 8], policy="auto")
    world.running(a=(3, "n0"), b=(3, "n0"), c=(2, "n1"), checkpointable=True)
    world.submit("big", gpus=8)
    assert world.step() == [Move("c", to="n0")]
    assert world.step() == [Start("big", on="n1"), Start("c", on="n0")]
    world.assert_settled()


def test_scenario_1_a_short_chain_of_moves_starts_the_job_and_every_moved_job_runs_again():
    world = World(nodes=[8, 8, 8], policy="auto")
    world.running(a4=(4, "n0"), a2=(2, "n0"), a1=(1, "n0"), b4=(4, "n1"), b2=(2, "n1"), checkpointable=True)
    world.running(c4=(4, "n2"), c2=(2, "n2"), c1=(1, "n2"), checkpointable=True)
    world.submit("new", gpus=4)
    assert set(world.step()) == {Move("a2", to="n1"), Move("a1", to="n2")}
    assert set(world.step()) == {Start("new", on="n0"), Start("a2", on="n1"), Start("a1", on="n2")}
    world.assert_settled()


@pytest.mark.parametrize("policy", STOPPING)
def test_scenario_2_nobody_is_stopped_in_vain_and_a_later_job_is_not_held_up(policy):
    world = World(nodes=[8] * 4, policy=policy)
    for node in ("n0", "n1", "n2", "n3"):
        world.running({f"{node}-high{i}": (1, node) for i in range(6)}, priority=2, checkpointable=True)
        world.running({f"{node}-low{i}": (1, node) for i in range(2)}, priority=0, checkpointable=True)
    world.submit("big", gpus=8, priority=1)
    assert world.step() == []
    world.submit("small", gpus=1, priority=1)
    (stop,) = world.step(after=60)
    assert "low" in stop.job
    assert world.step() == [Start("small", on=stop.job[:2])]
    world.assert_settled()


@pytest.mark.parametrize("policy", ["fifo", "auto"])
def test_scenario_3_a_job_that_waits_for_fragmentation_uses_no_quota(policy):
    world = World(nodes=[8, 8], policy=policy, teams=[Queue("red", quota=16 * GPU, limit=16 * GPU)])
    world.running(a=(4, "n0"), b=(4, "n1"), team="red")
    world.submit("big", gpus=8, team="red")
    assert world.step() == []
    assert str(world.scheduler.reason("big")) == "fragmentation: it needs 8 GPUs and 8 are free, but not together"
    assert world.state.ledger.quotas.held["red"] == 8 * GPU


@pytest.mark.parametrize("checkpointable", ["all", "none"])
@pytest.mark.parametrize("limit", [None, 3600])
@pytest.mark.parametrize("policy", ["easy", "auto", "greedy"])
def test_scenario_4_a_gang_starts_under_an_endless_stream_of_small_jobs(policy, limit, checkpointable):
    stream = [(f"s{i}", i * 400, 3000 + i % 7 * 80, 1, {"time_limit": limit, "user": "u"}) for i in range(900)]
    trace = trace_of([*stream, ("gang", 20_000, HOUR, 16)])
    run = simulate(trace, fleet_of([8, 8]), policy, checkpointable=checkpointable)
    delay = column(run, "delay")["gang"]
    if policy == "greedy":
        assert delay > 3 * DAY  # so the stream can starve it
    else:
        # auto's reservation is firm only after a wait that grows with the drain, which here takes an hour.
        assert delay < (10 * HOUR if policy == "auto" else HOUR)


@pytest.mark.parametrize("policy", ["easy", "auto"])
def test_scenario_4_backfill_takes_only_jobs_that_leave_the_reservation_on_time(policy):
    world = World(nodes=[8, 8], policy=policy, clairvoyant=True)
    world.running(a=(4, "n0"), b=(4, "n1"), duration=600 + HOUR)
    world.submit("gang", gpus=16, duration=HOUR)
    world.submit("long", gpus=4, duration=DAY)
    world.submit("short", gpus=4, duration=HOUR / 2)
    assert world.step() == [Start("short", on="n0")]
    assert world.cause("long") is Cause.RESERVED
    world.finish("a", "b", "short")
    assert world.step(after=HOUR) == [Start("gang", on="n0 n1")]


@pytest.mark.parametrize("policy", STOPPING)
def test_scenario_5_the_first_victim_out_is_not_started_again_in_the_room_being_made(policy):
    world = World(nodes=[8], policy=policy, slow_exits=True)
    world.running(a=(4, "n0"), b=(4, "n0"), checkpointable=True)
    world.submit("big", gpus=8, priority=1)
    assert set(world.step()) == {Stop("a"), Stop("b")}
    world.exit("a")
    assert world.step(after=5) == []
    assert world.cause("big") is Cause.DRAINING
    world.exit("b")
    assert world.step(after=25) == [Start("big", on="n0")]
    world.assert_settled()


@pytest.mark.parametrize("policy", PRESETS)
def test_scenario_6_sixty_gangs_on_two_nodes_all_finish(policy):
    draw = random.Random(6)
    sizes = [draw.randint(1, 8) for _ in range(60)]
    jobs = [(f"j{i}", i // 6, draw.randint(10, 9000), n, {"workers": n if i % 2 else 0}) for i, n in enumerate(sizes)]
    run = simulate(trace_of(jobs), fleet_of([8, 8]), policy, checkpointable="all")
    assert run.summary["jobs"]["finished"] == 60
    check_run(run)


@pytest.mark.parametrize("policy", ["fifo", "easy", "auto"])
def test_scenario_9_a_job_that_can_never_fit_is_told_so_and_gets_no_reservation(policy):
    world = World(nodes=[8, 8], policy=policy, cpus=72 * CPU)
    world.submit("huge", gpus=1, cpus=73)
    world.submit("next", gpus=16, cpus=144)
    assert world.step() == [
        Reject("huge", "can never fit: it needs 73 CPUs with its GPUs, and nodes have at most 72 each"),
        Start("next", on="n0 n1"),
    ]


@pytest.mark.parametrize("policy", PRESETS)
def test_scenario_10_sixteen_halves_fill_eight_gpus_and_no_more(policy):
    world = World(nodes=[8], policy=policy)
    for number in range(17):
        world.submit(f"half{number}", gpus=0.5)
    assert len(world.step()) == 16  # no start has been confirmed yet, and each already counts
    assert world.state.ledger.nodes[0].used == [GPU] * 8
    world.assert_settled()


@pytest.mark.parametrize("policy", STOPPING)
def test_scenario_12_one_waiting_job_stops_others_in_at_most_one_cluster(policy):
    world = World(nodes={"east": [8, 8], "west": [8, 8]}, policy=policy, slow_exits=True)
    world.running({node: (8, node) for node in ("east0", "east1", "west0", "west1")}, checkpointable=True)
    world.submit("big", gpus=16, priority=1)
    assert set(world.step()) == {Stop("east0"), Stop("east1")}
    world.assert_settled()  # however long they take to leave
