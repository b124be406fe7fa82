"""Each published method does what its description says."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import simulate
from gpufleet.ledger.ledger import Ledger
from gpufleet.model.job import Request
from gpufleet.model.reason import Cause
from gpufleet.model.units import CPU, DAY, GPU, HOUR, UNLIMITED
from gpufleet.policy.fragmentation import Fragmentation, FreeResources, NodeType
from gpufleet.policy.methods.defrags import space_time_score
from gpufleet.scheduler.jobs.shape import JobShape

from support.build import column, fleet_of, trace_of
from support.world import Move, Start, World

JAM = [("first", 0, 100, 4), ("whole", 1, 50, 8), ("long", 2, 500, 2), ("short", 3, 20, 2)]


@pytest.mark.parametrize(
    ("policy", "starts"),
    [
        ("fifo", [0, 100, 150, 150]),
        ("greedy", [0, 502, 2, 3]),
        ("sjf", [0, 100, 150, 3]),
        ("easy", [0, 100, 150, 3]),
        ("qssf", [0, 502, 2, 3]),
    ],
)
def test_who_gets_past_a_blocked_job(policy, starts):
    trace = trace_of([(*job, {"time_limit": job[2] if policy == "easy" else None}) for job in JAM])
    assert simulate(trace, fleet_of([8]), policy).jobs["start_time"].to_list() == starts


def test_srtf_stops_a_longer_job_which_pays_for_its_restart():
    run = simulate(trace_of([("long", 0, 1000, 8), ("short", 100, 50, 8)]), fleet_of([8]), "srtf", checkpointable="all")
    assert run.allocations.select("job_id", "start_time", "end_time").rows() == [
        ("long", 0, 100),
        ("short", 100, 150),
        ("long", 150, 150 + 60 + 900),
    ]
    assert run.summary["clairvoyant"]


def test_tiresias_demotes_a_job_when_its_service_passes_the_threshold():
    trace = trace_of([("old", 0, 1000, 8), ("new", 10, 50, 8)])
    run = simulate(trace, fleet_of([8]), "tiresias", checkpointable="all")
    assert column(run, "start_time")["new"] == 3200 / 8


def test_a_preset_that_stops_jobs_warns_when_none_is_checkpointable():
    run = simulate(trace_of([("long", 0, 1000, 8), ("short", 100, 50, 8)]), fleet_of([8]), "srtf")
    assert run.summary["restarts"] == 0
    assert any("none is checkpointable" in warning for warning in run.summary["warnings"])


def test_easy_without_time_limits_goes_by_each_users_history():
    past = [
        (f"{u}{i}", i, d, 0, {"user": u}) for u, d in (("quick", 10), ("slow", 5000), ("mid", 900)) for i in range(3)
    ]
    now = [("a", 6000, 900, 4, {"user": "mid"}), ("head", 6001, 10, 8)]
    backfill = [("slow", 6002, 10, 2, {"user": "slow"}), ("quick", 6003, 10, 2, {"user": "quick"})]
    starts = column(simulate(trace_of(past + now + backfill), fleet_of([8]), "easy"), "start_time")
    assert (starts["quick"], starts["head"], starts["slow"]) == (6003, 6900, 6910)


def test_easy_lets_a_long_job_use_what_the_reservation_can_spare():
    world = World(nodes=[8], policy="easy")
    world.running(a=(4, "n0"), time_limit=HOUR)
    world.submit("head", gpus=6)
    world.submit("spare", gpus=2, time_limit=DAY)
    world.submit("too-many", gpus=2, time_limit=DAY)
    assert world.step() == [Start("spare", on="n0")]
    assert world.cause("too-many") is Cause.RESERVED


@given(st.lists(st.sampled_from([2, 4, 6, 8]), min_size=2, max_size=4), st.randoms(use_true_random=True))
def test_scenario_4_backfill_never_delays_a_reservation_when_jobs_keep_to_their_limits(nodes, random):
    def job(name, time, gpus):
        duration = random.randint(10, 3000)
        return name, time, duration, gpus, {"time_limit": duration}

    earlier = [job(f"early{i}", 0, 1) for i in range(random.randint(1, sum(nodes)))]
    head = job("head", 1, random.randint(1, sum(nodes)))
    later = [job(f"late{i}", 2 + 40 * i, random.choice([1, 1, 2, 4])) for i in range(40)]
    alone, crowded = (simulate(trace_of([*earlier, head, *more]), fleet_of(nodes), "easy") for more in ([], later))
    assert column(crowded, "start_time")["head"] == column(alone, "start_time")["head"]


def unusable(mix, left):
    ledger = Ledger(fleet_of([8]))
    return Fragmentation({JobShape(request, ledger): share for request, share in mix.items()})(left)


def test_mcg_fragmentation_worked_by_hand():
    mix = {Request.simple(1 * GPU): 0.5, Request.simple(2 * GPU): 0.25, Request.simple(4 * GPU): 0.25}
    values = [unusable(mix, FreeResources(NodeType(8, ""), free, (), UNLIMITED, UNLIMITED)) for free in range(5)]
    assert values == [0, 0.5, 0.5, 0.75, 0]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (Request.simple(500), 0.3),  # only the part that is too small
        (Request.simple(GPU), 0.9),
        (Request.simple(2 * GPU), 1.9),  # it does not fit, so everything
        (Request.simple(500, cpus=5 * CPU), 1.9),
        (Request.simple(500, gpu_types=("other",)), 1.9),
        (Request.simple(0, cpus=CPU), 1.9),
    ],
)
def test_fgd_fragmentation_worked_by_hand(asked, expected):
    assert unusable({asked: 1.0}, FreeResources(NodeType(8, "T4"), 1, (300, 600), 4 * CPU, UNLIMITED)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("queue_weight", "node"), [(1.0, "n1"), (0.0, "n0")])
def test_mcg_keeps_room_for_the_jobs_that_are_waiting(queue_weight, node):
    world = World(nodes=[4, 5], policy="mcg", settings={"place.queue_weight": queue_weight, "walk": "in-order"})
    world.scheduler.fix_demand(Counter([Request.simple(GPU)]))
    world.submit("new", gpus=1)
    world.submit("four", gpus=4)
    assert world.step()[0] == Start("new", on=node)


@pytest.mark.parametrize(("settings", "node"), [({}, "west0"), ({"cluster": "none"}, "east1")])
def test_mcg_balances_clusters_unless_that_is_switched_off(settings, node):
    world = World(nodes={"east": [8, 8], "west": [8, 8]}, policy="mcg", settings=settings)
    world.running(a=(8, "east0"))
    world.submit("new", gpus=8)
    assert world.step() == [Start("new", on=node)]


@pytest.mark.parametrize(("blocked", "starts"), [(10, True), (11, False)])
def test_mcg_window_ends_with_the_job_that_takes_its_budget_below_zero(blocked, starts):
    world = World(nodes=[8], policy="mcg")
    world.running(a=(4, "n0"))
    for number in range(blocked):
        world.submit(f"big{number}", gpus=8)
    world.submit("small", gpus=1)
    assert world.step() == [Start("small", on="n0")] * starts


@pytest.mark.parametrize("policy", ["random", "best-fit", "fgd", "mcg"])
@pytest.mark.parametrize("skip", [True, False])
def test_skipping_blocked_jobs_is_a_setting_of_every_placement_policy(policy, skip):
    world = World(nodes=[8], policy=policy, settings={"walk.skip": skip})
    world.running(a=(4, "n0"))
    for number in range(20):
        world.submit(f"big{number}", gpus=8)
    world.submit("small", gpus=1)
    assert world.step() == [Start("small", on="n0")] * skip


def test_stbf_prefers_a_node_whose_jobs_end_at_the_same_time_to_a_tighter_one():
    world = World(nodes=[8, 8], policy="stbf", clairvoyant=True)
    world.running(brief=(6, "n0"), duration=600 + 100)
    world.running(alike=(4, "n1"), duration=600 + 800)
    world.submit("new", gpus=2, duration=1000)
    assert world.step() == [Start("new", on="n1")]
    new, tight = world.state.entries["new"], world.state.ledger.nodes[0]
    assert space_time_score(world.state, new, tight, new.shape.largest.part(2)) == pytest.approx(0 / 8 + 900 / 1000)


def test_defrags_empties_a_node_after_a_job_ends_but_moves_only_checkpointable_jobs():
    world = World(nodes=[8, 8, 8], policy="defrags", clairvoyant=True)
    world.running(fixed=(1, "n0"), ending=(1, "n0"), stays=(4, "n2"))
    world.running(free=(3, "n1"), checkpointable=True)
    world.finish("ending")
    assert world.step() == [Move("free", to="n2")]
    assert world.step() == [Start("free", on="n2")]


def test_defrags_swaps_with_a_smaller_job_whose_node_then_fills():
    world = World(nodes=[8, 8, 8], policy="defrags", clairvoyant=True)
    world.running(a3=(3, "n0"), b3=(3, "n0"), c5=(5, "n1"), d2=(2, "n1"), ending=(8, "n2"), checkpointable=True)
    world.finish("ending")
    assert set(world.step()) == {Move("a3", to="n1"), Move("d2", to="n0")}
    world.step()
    assert [node.idle for node in world.state.ledger.nodes] == [3, 0, 8]
