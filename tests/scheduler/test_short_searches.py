"""The searches that look at few nodes, or not at every pass, agree with those that look at all."""

import math
import random
from functools import partial

import pytest

from gpufleet.model.units import DAY, HOUR
from gpufleet.scheduler.placement.node_victims import nodes_of
from gpufleet.scheduler.placement.victim_sets import cheapest_victim_sets
from gpufleet.scheduler.preemption.clearable import ClearableNodes
from gpufleet.scheduler.preemption.reservation import earliest_fit, fits_within, roughly_ends_in

from support.invariants import check_ledger
from support.world import Stop, World

ASKED = [{"gpus": 3}, {"gpus": 4}, {"gpus": 8}, {"gpus": 11}, {"gpus": 16}, {"gpus": 6, "workers": 3}]


def busy_world(draw, nodes):
    """With at most one idle GPU on each node, and a waiting job for each of `ASKED` that does not fit."""
    world = World(nodes=nodes, policy="greedy", clairvoyant=True)
    for index, idle in enumerate(nodes):
        while idle > 1:
            gpus = draw.randint(1, idle)
            world.running({f"r{index}.{idle}": (gpus, f"n{index}")}, duration=draw.uniform(700, 5000))
            idle -= gpus
    for number, asked in enumerate(ASKED):
        world.submit(str(number), **asked)
    assert world.step() == []
    return world, [world.state.entries[str(number)] for number in range(len(ASKED))]


@pytest.mark.parametrize("nodes", [[8] * 5, [8, 4, 8, 2, 4]])
def test_leaving_out_the_nodes_that_cannot_be_cleared_changes_no_answer(nodes):
    draw, answers = random.Random(0), set()
    for _ in range(15):
        world, waiting = busy_world(draw, nodes)
        state, seconds = world.state, draw.uniform(500, 4500)
        ends_in, (cluster,) = partial(roughly_ends_in, state), state.ledger.clusters.values()
        for entry in waiting:
            fits = fits_within(seconds, state, entry, entry.shape.options)
            earliest = earliest_fit(entry, ends_in, entry.shape.options)
            assert fits == (earliest.wait < seconds)
            answers.add(fits)

            clearable = ClearableNodes(entry.shape, cluster, cluster.all)
            for node in cluster.nodes:
                for task in node.tasks:
                    clearable.free(node, task)
            sets = cheapest_victim_sets(entry.shape, cluster, clearable.nodes, ends_in, max)
            assert max(each.cost for each in sets) == earliest.wait
    assert answers == {True, False}


@pytest.mark.parametrize("size", [1, 4])
def test_a_search_by_gangs_finds_what_one_node_by_node_does(size):
    draw, answers = random.Random(size), set()
    for _ in range(8):
        world = World(nodes=[size] * 120, policy="greedy")
        for number in range(14):
            world.submit(str(number), draw.choice([0, 1, 3, 17 * size, 20 * size + 1, 45 * size]), cpus=1)
        world.step()
        ledger = world.state.ledger
        (cluster,) = ledger.clusters.values()
        ledger.set_up(draw.choice(cluster.nodes), False)
        for number, gpus in enumerate([1, size, 2 * size + 1, 40 * size, 70 * size + 2]):
            world.submit(f"probe{number}", gpus)
        world.step()
        prices = {job: draw.choice([1.0, 2.0, 3.0, math.inf]) for job in world.state.entries}
        nodes, gangs = draw.getrandbits(120) | draw.getrandbits(120) | draw.getrandbits(120), cluster.gangs
        assert gangs
        check_ledger(ledger)
        for entry in world.state.entries.values():
            found = []
            for cluster.gangs in ({}, gangs):
                sets = (
                    cheapest_victim_sets(entry.shape, cluster, nodes, lambda task, of=prices: of[task.job], sum) or []
                )
                victims = dict.fromkeys(task.job for each in sets for task in each.victims)
                found.append((nodes_of(sets), list(victims), {each.cost for each in sets}))
            assert found[0] == found[1]
            answers.add(len(sets) < nodes_of(sets).bit_count() if sets else None)
    assert answers == {True, False, None}


def test_of_many_nodes_the_job_that_ranks_worst_now_is_stopped():
    world = World(nodes=[8] * 20, policy="auto", clairvoyant=True)
    for index in range(20):
        world.running({f"r{index}": (8, f"n{index}")}, duration=DAY + (index * 7 % 20) * HOUR, checkpointable=True)
    world.submit("first", 8, duration=HOUR, checkpointable=True)
    assert world.step() == [Stop("r17")]
    world.step()
    world.submit("second", 8, duration=HOUR, checkpointable=True)
    assert world.step(after=1) == [Stop("r14")]


@pytest.mark.parametrize(("queued", "stops_at_once"), [(3, True), (40, False)])
def test_only_a_long_queue_pauses_the_search_of_a_job_that_has_waited_long(queued, stops_at_once):
    world = World(nodes=[8], policy="auto", settings={"reserve": "none"}, clairvoyant=True)
    world.running(fixed=(4, "n0"), duration=DAY)
    world.running(long=(4, "n0"), duration=90 * DAY, checkpointable=True)
    for number in range(queued):
        world.submit(str(number), 8, duration=600)
    assert world.step() == world.step(after=16 * HOUR) == []
    world.finish("fixed")
    assert world.step(after=60) == ([Stop("long")] if stops_at_once else [])
    if not stops_at_once:
        assert world.step(after=8 * HOUR) == [Stop("long")]


def test_a_failed_search_is_remembered_no_longer_than_its_job():
    world = World(nodes=[1] * 260, policy="auto")
    world.submit("stays", 259)
    world.submit("may stop", 1, checkpointable=True)
    world.step()
    world.submit("waits", 2)
    assert world.step(after=5) == []
    failed = world.scheduler.stages.room._planner._failed
    assert len(failed) == 1
    world.cancel("waits")
    world.step()
    assert not failed


def test_a_node_whose_gpu_is_shared_is_not_counted_as_certain_room():
    world = World(nodes=[1], policy="greedy")
    for name in "ab":
        world.submit(name, 0.5)
    world.submit("whole", 1)
    world.step()
    (node,) = world.state.ledger.nodes
    clearable = ClearableNodes(world.state.entries["whole"].shape, node.cluster, node.bit)
    clearable.free(node, node.tasks[0])
    assert (len(node.tasks), clearable.nodes, clearable.with_full_room) == (2, node.bit, 0)
