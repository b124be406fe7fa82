"""`auto` where a job may use more nodes than its searches look at."""

from hypothesis import given
from hypothesis import strategies as st

from gpufleet import simulate
from gpufleet.model.allocation import Allocation, TaskRequest
from gpufleet.model.job import Request
from gpufleet.model.units import DAY
from gpufleet.scheduler.placement.diagnose import probe_for
from gpufleet.scheduler.preemption.shortlist import shortlist

from support.build import column, fleet_of, trace_of
from support.world import Move, Start, Stop, World

NODES = 260


def full_but_for(world, free):
    world.running({f"j{n}": (8, f"n{n}") for n in range(NODES) if n not in free})


@given(st.lists(st.integers(0, 8), min_size=9, max_size=9), st.integers(0, 1000))
def test_the_shortlist_is_the_emptiest_nodes(idle, turn):
    world = World(nodes=[8] * NODES, policy="fifo")
    for number in range(NODES):
        node = world.state.ledger.nodes[number]
        world.state.ledger.set_up(node, number % 29 == 0)
        world.state.ledger.book(Allocation((node.allocate("x", TaskRequest(8 - idle[number // 29], 1000, 0, 0)),)))
    entry = probe_for(Request.simple(16_000), world.state.ledger)
    ((cluster, nodes),) = shortlist(entry, turn).items()
    assert sorted(node.idle for node in cluster.members(nodes)) == sorted(idle)[-6:]


def test_it_still_moves_the_fewest_jobs_that_free_a_node():
    world = World(nodes=[8] * NODES, policy="auto")
    full_but_for(world, {100, 200})
    world.running(a=(6, "n100"), b=(2, "n200"), checkpointable=True)
    world.submit("big", gpus=8)
    assert world.step() == [Move("b", to="n100")]
    assert Start("big", on="n200") in world.step()


def test_priority_finds_the_one_job_that_can_be_stopped():
    world = World(nodes=[8] * NODES, policy="auto")
    full_but_for(world, {123})
    world.running(low=(8, "n123"), checkpointable=True)
    world.submit("urgent", gpus=8, priority=1)
    assert world.step() == [Stop("low")]


def test_a_gang_gets_past_an_endless_stream_of_small_jobs():
    pinning = [(f"p{n}", 0, 30 * DAY, 8) for n in range(NODES - 2)]
    stream = [(f"s{n}", n * 600, 7200, 1) for n in range(600)]
    trace, fleet = trace_of([*pinning, *stream, ("gang", 7000, 600, 16)]), fleet_of([8] * NODES)
    assert column(simulate(trace, fleet, "auto"), "delay")["gang"] < 1.5 * DAY
    assert column(simulate(trace, fleet, "greedy"), "delay")["gang"] > 4 * DAY
